use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;
use crate::jail::fail_syscall;
use crate::virtio::testing::*;

const SECTORS: u64 = 2048;

/// A block device, with its file, its driver and the supervisor's socket.
struct Disk {
    block: Block,
    file: File,
    driver: Driver,
    rings: [Ring; 1],
    supervisor: Supervisor,
}

impl Disk {
    fn new(access: Access) -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SECTORS * SECTOR_BYTES).unwrap();
        let (supervisor, events) = Supervisor::new();
        let ([driver], rings) = Driver::with_rings();
        Self {
            block: Block::new(file.try_clone().unwrap(), "scratch", access, events).unwrap(),
            file,
            driver,
            rings,
            supervisor,
        }
    }

    /// Adds a request, with its data and its `output` bytes split over several descriptors.
    fn offer(&mut self, kind: u32, sector: u64, input: &[u8], output: usize) {
        let header = Header {
            kind: kind.into(),
            reserved: 0.into(),
            sector: sector.into(),
        };
        let (first, second) = input.split_at(input.len() / 3);
        let writable = [output / 3, output - output / 3, 1];
        self.driver
            .offer(&[header.as_bytes(), first, second], &writable);
    }

    fn process(&mut self) {
        self.block.process(&mut self.rings).unwrap();
    }

    /// Processes the queue on a thread where the host fails `call` with `error`.
    fn process_failing(&mut self, call: libc::c_long, error: i32) -> Result<(), Fault> {
        let process = || {
            fail_syscall(call, error).unwrap();
            self.block.process(&mut self.rings)
        };
        std::thread::scope(|scope| scope.spawn(process).join().unwrap())
    }

    /// Returns the status of the next completed request.
    fn status(&mut self) -> Option<u8> {
        self.driver.take_whole()?.1.pop()
    }

    /// Performs one request, and returns its status and output.
    fn run(&mut self, kind: u32, sector: u64, input: &[u8], output: usize) -> (u8, Vec<u8>) {
        self.offer(kind, sector, input, output);
        self.process();
        let (_, mut data) = self.driver.take_whole().unwrap();
        (data.pop().unwrap(), data)
    }

    fn contents(&self) -> Vec<u8> {
        let mut data = vec![0; self.file.metadata().unwrap().len().try_into().unwrap()];
        self.file.read_exact_at(&mut data, 0).unwrap();
        data
    }

    fn is_blank(&self) -> bool {
        self.contents() == vec![0; (SECTORS * SECTOR_BYTES).try_into().unwrap()]
    }
}

/// Encodes one range of a discard request.
fn range(sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    let range = DiscardRange {
        sector: sector.into(),
        sectors: sectors.into(),
        flags: flags.into(),
    };
    range.as_bytes().to_vec()
}

/// What is written is in the file and reads back.
#[test]
fn write_and_read_back() {
    let mut disk = Disk::new(Access::ReadWrite);
    let data = random_bytes(1, 4096);
    assert_eq!(disk.run(VIRTIO_BLK_T_OUT, 3, &data, 0).0, STATUS_OK);
    assert_eq!(disk.run(VIRTIO_BLK_T_FLUSH, 0, &[], 0).0, STATUS_OK);
    assert_eq!(disk.contents()[3 * 512..][..4096], data);
    assert_eq!(disk.run(VIRTIO_BLK_T_IN, 3, &[], 4096), (STATUS_OK, data));
}

/// The guest reads the size and the serial.
#[test]
fn reports_size_and_serial() {
    let mut disk = Disk::new(Access::ReadWrite);
    assert_eq!(disk.block.describe().config[..8], SECTORS.to_le_bytes());
    let serial = b"scratch\0\0\0\0\0\0\0\0\0\0\0\0\0".to_vec();
    assert_eq!(
        disk.run(VIRTIO_BLK_T_GET_ID, 0, &[], 20),
        (STATUS_OK, serial)
    );
}

/// A read only disk refuses changes though its file is writable.
#[test]
fn read_only_disk_refuses_changes() {
    let mut disk = Disk::new(Access::ReadOnly);
    assert_eq!(
        disk.run(VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0,
        STATUS_IO_ERROR
    );
    let discard = range(0, 8, 0);
    assert_eq!(
        disk.run(VIRTIO_BLK_T_DISCARD, 0, &discard, 0).0,
        STATUS_IO_ERROR
    );
    assert!(disk.is_blank());
}

/// Bad requests fail and change nothing.
#[test]
fn bad_requests_change_nothing() {
    let mut disk = Disk::new(Access::ReadWrite);
    for (kind, sector, input, expected) in [
        (VIRTIO_BLK_T_OUT, SECTORS, vec![1; 512], STATUS_IO_ERROR),
        (
            VIRTIO_BLK_T_OUT,
            SECTORS - 1,
            vec![1; 1024],
            STATUS_IO_ERROR,
        ),
        (VIRTIO_BLK_T_OUT, u64::MAX, vec![1; 512], STATUS_IO_ERROR),
        (VIRTIO_BLK_T_OUT, 1 << 55, vec![1; 512], STATUS_IO_ERROR),
        (VIRTIO_BLK_T_OUT, 0, vec![1; 511], STATUS_IO_ERROR),
        (VIRTIO_BLK_T_GET_ID, 0, vec![], STATUS_IO_ERROR),
        (
            VIRTIO_BLK_T_DISCARD,
            0,
            range(1, u32::MAX, 0),
            STATUS_IO_ERROR,
        ),
        (
            VIRTIO_BLK_T_DISCARD,
            0,
            range(0, 8, 0).repeat(33),
            STATUS_IO_ERROR,
        ),
        (VIRTIO_BLK_T_DISCARD, 0, vec![0; 15], STATUS_IO_ERROR),
        (VIRTIO_BLK_T_DISCARD, 0, range(0, 8, 1), STATUS_UNSUPPORTED),
        (99, 0, vec![], STATUS_UNSUPPORTED),
    ] {
        assert_eq!(
            disk.run(kind, sector, &input, 0).0,
            expected,
            "{kind} at {sector}"
        );
    }
    assert!(disk.is_blank());
}

/// A request without a header or a status is a fault.
#[test]
fn short_request_is_a_fault() {
    for (header, status) in [(15, 1), (16, 0)] {
        let mut disk = Disk::new(Access::ReadWrite);
        disk.driver.offer(&[&vec![0; header]], &[status]);
        assert!(matches!(
            disk.block.process(&mut disk.rings),
            Err(Fault::Driver(_))
        ));
    }
}

/// A discard frees the space in the host's file.
#[test]
fn discard_frees_space() {
    let mut disk = Disk::new(Access::ReadWrite);
    disk.run(VIRTIO_BLK_T_OUT, 0, &vec![1; 512 << 10], 0);
    disk.run(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let before = disk.file.metadata().unwrap().blocks();
    let ranges = [range(0, 512, 0), range(512, 512, 0), range(9, 0, 0)].concat();
    assert_eq!(disk.run(VIRTIO_BLK_T_DISCARD, 0, &ranges, 0).0, STATUS_OK);
    assert!(disk.file.metadata().unwrap().blocks() < before);
    assert!(disk.is_blank());
}

/// While the host's disk is full, a write and the flush after it wait. Both succeed once there is
/// space.
#[test]
fn full_host_delays_writes() {
    for full in [libc::ENOSPC, libc::EDQUOT] {
        let mut disk = Disk::new(Access::ReadWrite);
        disk.offer(VIRTIO_BLK_T_OUT, 0, &[7; 512], 0);
        disk.offer(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
        disk.process_failing(libc::SYS_pwritev2, full).unwrap();
        wait_readable(disk.block.wakeup_fd().unwrap());
        disk.process_failing(libc::SYS_pwritev2, full).unwrap();
        assert_eq!(disk.status(), None);
        assert!(matches!(disk.supervisor.event(), Some(Event::DiskFull)));
        assert!(disk.supervisor.event().is_none());

        wait_readable(disk.block.wakeup_fd().unwrap());
        disk.process();
        assert_eq!([disk.status(), disk.status()], [Some(STATUS_OK); 2]);
        assert_eq!(disk.contents()[..512], [7; 512]);
        assert!(matches!(disk.supervisor.event(), Some(Event::DiskFreed)));
        assert!(!is_readable(disk.block.wakeup_fd().unwrap(), 0));
    }
}

/// A flush that fails on the host is never acknowledged, and ends the machine process.
#[test]
fn failed_flush_is_a_fault() {
    let mut disk = Disk::new(Access::ReadWrite);
    disk.offer(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let result = disk.process_failing(libc::SYS_fdatasync, libc::ENOSPC);
    assert!(matches!(result, Err(Fault::Flush(_))));
    assert_eq!(disk.status(), None);
}

/// A write that exceeds the quota waits, and goes on once the file has shrunk.
#[test]
fn quota_delays_writes() {
    let mut disk = Disk::new(Access::ReadWrite);
    disk.block.quota = DiskQuota::with_ceiling(400 << 10);
    let data = vec![7; 256 << 10];
    assert_eq!(disk.run(VIRTIO_BLK_T_OUT, 0, &data, 0).0, STATUS_OK);
    disk.file.sync_all().unwrap();
    disk.offer(VIRTIO_BLK_T_OUT, 512, &data, 0);
    disk.process();
    assert_eq!(disk.status(), None);
    assert!(matches!(disk.supervisor.event(), Some(Event::DiskFull)));

    disk.file.set_len(0).unwrap();
    disk.process();
    assert_eq!(disk.status(), Some(STATUS_OK));
    assert!(matches!(disk.supervisor.event(), Some(Event::DiskFreed)));
}
