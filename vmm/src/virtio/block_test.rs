use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;
use crate::jail::fail_syscall;
use crate::virtio::testing::*;

const SECTORS: u64 = 2048;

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

    fn status(&mut self) -> Option<u8> {
        self.driver.take_whole()?.1.pop()
    }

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

fn range(sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    let range = DiscardRange {
        sector: sector.into(),
        sectors: sectors.into(),
        flags: flags.into(),
    };
    range.as_bytes().to_vec()
}

#[test]
fn what_is_written_is_in_the_file_and_reads_back() {
    let mut disk = Disk::new(Access::ReadWrite);
    let data = random_bytes(1, 4096);
    assert_eq!(disk.run(VIRTIO_BLK_T_OUT, 3, &data, 0).0, STATUS_OK);
    assert_eq!(disk.run(VIRTIO_BLK_T_FLUSH, 0, &[], 0).0, STATUS_OK);
    assert_eq!(disk.contents()[3 * 512..][..4096], data);
    assert_eq!(disk.run(VIRTIO_BLK_T_IN, 3, &[], 4096), (STATUS_OK, data));
}

#[test]
fn the_guest_reads_the_size_and_the_serial() {
    let mut disk = Disk::new(Access::ReadWrite);
    assert_eq!(disk.block.describe().config[..8], SECTORS.to_le_bytes());
    let serial = b"scratch\0\0\0\0\0\0\0\0\0\0\0\0\0".to_vec();
    assert_eq!(
        disk.run(VIRTIO_BLK_T_GET_ID, 0, &[], 20),
        (STATUS_OK, serial)
    );
}

#[test]
fn a_read_only_disk_refuses_changes_though_its_file_is_writable() {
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

#[test]
fn bad_requests_fail_and_change_nothing() {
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

#[test]
fn a_request_without_a_header_or_a_status_is_a_fault() {
    for (header, status) in [(15, 1), (16, 0)] {
        let mut disk = Disk::new(Access::ReadWrite);
        disk.driver.offer(&[&vec![0; header]], &[status]);
        assert!(matches!(
            disk.block.process(&mut disk.rings),
            Err(Fault::Driver(_))
        ));
    }
}

#[test]
fn a_discard_gives_the_space_back() {
    let mut disk = Disk::new(Access::ReadWrite);
    disk.run(VIRTIO_BLK_T_OUT, 0, &vec![1; 512 << 10], 0);
    disk.run(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let before = disk.file.metadata().unwrap().blocks();
    let ranges = [range(0, 512, 0), range(512, 512, 0), range(9, 0, 0)].concat();
    assert_eq!(disk.run(VIRTIO_BLK_T_DISCARD, 0, &ranges, 0).0, STATUS_OK);
    assert!(disk.file.metadata().unwrap().blocks() < before);
    assert!(disk.is_blank());
}

#[test]
fn a_full_host_holds_the_write_and_the_flush_behind_it_until_there_is_room() {
    for full in [libc::ENOSPC, libc::EDQUOT] {
        let mut disk = Disk::new(Access::ReadWrite);
        disk.offer(VIRTIO_BLK_T_OUT, 0, &[7; 512], 0);
        disk.offer(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
        disk.process_failing(libc::SYS_pwritev2, full).unwrap();
        wait_readable(disk.block.wakeup().unwrap());
        disk.process_failing(libc::SYS_pwritev2, full).unwrap();
        assert_eq!(disk.status(), None);
        assert!(matches!(disk.supervisor.event(), Some(Event::DiskFull)));
        assert!(disk.supervisor.event().is_none());

        wait_readable(disk.block.wakeup().unwrap());
        disk.process();
        assert_eq!([disk.status(), disk.status()], [Some(STATUS_OK); 2]);
        assert_eq!(disk.contents()[..512], [7; 512]);
        assert!(matches!(disk.supervisor.event(), Some(Event::DiskFreed)));
        assert!(!is_readable(disk.block.wakeup().unwrap(), 0));
    }
}

#[test]
fn a_flush_that_the_host_fails_is_never_acknowledged_and_ends_the_machine() {
    let mut disk = Disk::new(Access::ReadWrite);
    disk.offer(VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let result = disk.process_failing(libc::SYS_fdatasync, libc::ENOSPC);
    assert!(matches!(result, Err(Fault::Flush(_))));
    assert_eq!(disk.status(), None);
}
