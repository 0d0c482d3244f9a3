//! Stops chosen system calls of the guest's programs, so that the guest agent can answer them. See
//! `seccomp_unotify(2)`. This is a convenience, and enforces nothing.

#![expect(unsafe_code, reason = "rustix has no seccomp calls")]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_long, seccomp_data, seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};

/// `AUDIT_ARCH_*` of the native system calls. Those of a 32-bit program have other numbers.
#[cfg(target_arch = "x86_64")]
const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCH: u32 = 0xc000_00b7;

/// A system call that waits for its answer.
#[derive(Clone, Copy)]
pub struct Call {
    id: u64,
    /// The thread that made the call.
    pub thread: u32,
    pub number: c_long,
    pub args: [u64; 6],
}

/// What becomes of a [`Call`].
pub enum Answer {
    /// The kernel runs the call as usual.
    Continue,
    /// The call returns this result, and the kernel does nothing.
    Done(io::Result<()>),
}

/// Receives the stopped calls. Once it is dropped, they fail with `ENOSYS`.
pub struct Listener(OwnedFd);

impl Listener {
    /// Stops the calls with these `numbers` in this thread, and in every thread and process that
    /// descends from it. The caller is root, so set-user-id programs keep working.
    pub fn install(numbers: &[c_long]) -> io::Result<Self> {
        let mut program = filter(numbers).map_err(io::Error::other)?;
        let program = libc::sock_fprog {
            len: program.len().try_into().map_err(io::Error::other)?,
            filter: program.as_mut_ptr(),
        };
        // A signal must not interrupt a call that is being carried out, or it would be repeated.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: `program` points to `len` instructions, which outlive the call.
        let fd = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        let fd = RawFd::try_from(fd).map_err(io::Error::other)?;
        // SAFETY: the call returned a new descriptor, which nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Waits for the next call. Fails with `ENOENT` if its thread has just been interrupted.
    pub fn receive(&self) -> io::Result<Call> {
        // SAFETY: the structure has only integers, and the kernel requires it to be zero.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request takes a `seccomp_notif`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }?;
        Ok(Call {
            id: call.id,
            thread: call.pid,
            number: call.data.nr.into(),
            args: call.data.args,
        })
    }

    /// Lets the thread that made `call` go on. Fails if it has been killed.
    pub fn answer(&self, call: Call, answer: Answer) -> io::Result<()> {
        let mut response = seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: 0,
            flags: 0,
        };
        match answer {
            Answer::Continue => {
                let flag = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into();
                response.flags = flag.map_err(io::Error::other)?;
            }
            Answer::Done(Ok(())) => {}
            Answer::Done(Err(error)) => response.error = -error.raw_os_error().unwrap_or(libc::EIO),
        }
        // SAFETY: this request takes a `seccomp_notif_resp`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) }
    }

    /// Makes the descriptor `number` of the process that made `call` a duplicate of `file`. `flags`
    /// is `O_CLOEXEC` or 0.
    pub fn replace_descriptor(
        &self,
        call: Call,
        number: u32,
        file: BorrowedFd<'_>,
        flags: u32,
    ) -> io::Result<()> {
        let set_number = libc::SECCOMP_ADDFD_FLAG_SETFD.try_into();
        let mut request = seccomp_notif_addfd {
            id: call.id,
            flags: set_number.map_err(io::Error::other)?,
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: number,
            newfd_flags: flags,
        };
        // SAFETY: this request takes a `seccomp_notif_addfd`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// # Safety
    ///
    /// `T` must be the structure that `request` takes.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: the kernel accesses one `T`, as the caller has promised.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }
}

/// Returns a BPF program that reports the native calls with these `numbers`, and allows all others.
fn filter(numbers: &[c_long]) -> Result<Vec<libc::sock_filter>, std::num::TryFromIntError> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
    const SKIP_IF_EQUAL: u32 = BPF_JMP | BPF_JEQ | BPF_K;
    const RETURN: u32 = BPF_RET | BPF_K;

    // The code, the operand, and how many instructions a comparison skips if it is true or false.
    let mut program = vec![
        (LOAD, offset_of!(seccomp_data, arch).try_into()?, 0, 0),
        (SKIP_IF_EQUAL, NATIVE_ARCH, 1, 0),
        (RETURN, libc::SECCOMP_RET_ALLOW, 0, 0),
        (LOAD, offset_of!(seccomp_data, nr).try_into()?, 0, 0),
    ];
    for &number in numbers {
        program.push((SKIP_IF_EQUAL, number.try_into()?, 0, 1));
        program.push((RETURN, libc::SECCOMP_RET_USER_NOTIF, 0, 0));
    }
    program.push((RETURN, libc::SECCOMP_RET_ALLOW, 0, 0));

    let encode = |(code, k, jt, jf): (u32, u32, u8, u8)| {
        let code = code.try_into()?;
        Ok(libc::sock_filter { code, jt, jf, k })
    };
    program.into_iter().map(encode).collect()
}
