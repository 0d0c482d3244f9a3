//! The FUSE protocol's constants and message layouts, from Linux's `include/uapi/linux/fuse.h`.
//!
//! A struct named `...In` is part of a request, and one named `...Out` is part of a reply.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const MAJOR: u32 = 7;
pub(crate) const MINOR: u32 = 38;
/// The first protocol version that supports virtio-fs.
pub(crate) const OLDEST_MINOR: u32 = 31;
/// The node id of the root directory.
pub(crate) const ROOT: u64 = 1;

/// The opcodes of requests.
pub(crate) mod op {
    pub(crate) const LOOKUP: u32 = 1;
    pub(crate) const FORGET: u32 = 2;
    pub(crate) const GETATTR: u32 = 3;
    pub(crate) const SETATTR: u32 = 4;
    pub(crate) const READLINK: u32 = 5;
    pub(crate) const SYMLINK: u32 = 6;
    pub(crate) const MKNOD: u32 = 8;
    pub(crate) const MKDIR: u32 = 9;
    pub(crate) const UNLINK: u32 = 10;
    pub(crate) const RMDIR: u32 = 11;
    pub(crate) const RENAME: u32 = 12;
    pub(crate) const LINK: u32 = 13;
    pub(crate) const OPEN: u32 = 14;
    pub(crate) const READ: u32 = 15;
    pub(crate) const WRITE: u32 = 16;
    pub(crate) const STATFS: u32 = 17;
    pub(crate) const RELEASE: u32 = 18;
    pub(crate) const FSYNC: u32 = 20;
    pub(crate) const SETXATTR: u32 = 21;
    pub(crate) const GETXATTR: u32 = 22;
    pub(crate) const LISTXATTR: u32 = 23;
    pub(crate) const REMOVEXATTR: u32 = 24;
    pub(crate) const FLUSH: u32 = 25;
    pub(crate) const INIT: u32 = 26;
    pub(crate) const OPENDIR: u32 = 27;
    pub(crate) const READDIR: u32 = 28;
    pub(crate) const RELEASEDIR: u32 = 29;
    pub(crate) const FSYNCDIR: u32 = 30;
    pub(crate) const GETLK: u32 = 31;
    pub(crate) const SETLK: u32 = 32;
    pub(crate) const SETLKW: u32 = 33;
    pub(crate) const CREATE: u32 = 35;
    pub(crate) const INTERRUPT: u32 = 36;
    pub(crate) const DESTROY: u32 = 38;
    pub(crate) const IOCTL: u32 = 39;
    pub(crate) const BATCH_FORGET: u32 = 42;
    pub(crate) const FALLOCATE: u32 = 43;
    pub(crate) const READDIRPLUS: u32 = 44;
    pub(crate) const RENAME2: u32 = 45;
    pub(crate) const LSEEK: u32 = 46;
    pub(crate) const COPY_FILE_RANGE: u32 = 47;
    pub(crate) const TMPFILE: u32 = 51;
}

/// The capability flags that `INIT` negotiates.
pub(crate) mod capability {
    pub(crate) const ASYNC_READ: u32 = 1 << 0;
    pub(crate) const POSIX_LOCKS: u32 = 1 << 1;
    pub(crate) const ATOMIC_O_TRUNC: u32 = 1 << 3;
    pub(crate) const BIG_WRITES: u32 = 1 << 5;
    pub(crate) const FLOCK_LOCKS: u32 = 1 << 10;
    pub(crate) const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub(crate) const DO_READDIRPLUS: u32 = 1 << 13;
    pub(crate) const ASYNC_DIO: u32 = 1 << 15;
    pub(crate) const PARALLEL_DIROPS: u32 = 1 << 18;
    pub(crate) const MAX_PAGES: u32 = 1 << 22;
    pub(crate) const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
    /// The message has a second word of flags.
    pub(crate) const INIT_EXT: u32 = 1 << 30;
    /// In the second word: a file that bypasses the page cache can still be mapped.
    pub(crate) const DIRECT_IO_ALLOW_MMAP: u32 = 1 << 4;
}

/// The bits of `SetattrIn::valid`, which say which attributes to change.
pub(crate) mod set {
    pub(crate) const MODE: u32 = 1 << 0;
    pub(crate) const UID: u32 = 1 << 1;
    pub(crate) const GID: u32 = 1 << 2;
    pub(crate) const SIZE: u32 = 1 << 3;
    pub(crate) const ATIME: u32 = 1 << 4;
    pub(crate) const MTIME: u32 = 1 << 5;
    pub(crate) const ATIME_NOW: u32 = 1 << 7;
    pub(crate) const MTIME_NOW: u32 = 1 << 8;
    /// The change drops the set-id bits.
    pub(crate) const KILL_SET_ID: u32 = 1 << 11;
}

/// In a reply to an open: reads and writes bypass the guest's page cache.
pub(crate) const OPEN_DIRECT_IO: u32 = 1 << 0;
/// In a reply to an open: the data that the guest has cached is still valid.
pub(crate) const OPEN_KEEP_CACHE: u32 = 1 << 1;
/// In a reply to `OPENDIR`: the guest may cache the listing.
pub(crate) const OPEN_CACHE_DIR: u32 = 1 << 3;
/// In a reply to an open: a `close` sends no `FLUSH`, and does not wait for dirty mapped pages.
pub(crate) const OPEN_NO_FLUSH: u32 = 1 << 5;
/// In an open that empties the file: that drops the set-id bits.
pub(crate) const OPEN_KILL_SET_ID: u32 = 1 << 0;
/// Marks a lock request that comes from `flock` and not from `fcntl`.
pub(crate) const LOCK_FLOCK: u32 = 1 << 0;
/// Marks a write of a mapped page. The request's file handle and flags are only the kernel's guess.
pub(crate) const WRITE_CACHE: u32 = 1 << 0;
/// Marks a write that drops the set-id bits.
pub(crate) const WRITE_KILL_SET_ID: u32 = 1 << 2;
/// In an `FSYNC` request: flush the data but not the metadata, as `fdatasync` does.
pub(crate) const FSYNC_DATA_ONLY: u32 = 1 << 0;

/// Declares structs that convert to and from bytes, with all fields visible to the crate.
macro_rules! layouts {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type),* }
    )*};
}

layouts! {
    struct InHeader {
        len: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, padding: u32,
    }
    struct OutHeader { len: u32, error: i32, unique: u64 }
    struct InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    struct InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32,
        max_background: u16, congestion_threshold: u16, max_write: u32, time_gran: u32,
        max_pages: u16, map_alignment: u16, flags2: u32, unused: [u32; 7],
    }
    struct Attr {
        ino: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64,
        atime_nsec: u32, mtime_nsec: u32, ctime_nsec: u32,
        mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32, blksize: u32, flags: u32,
    }
    struct EntryOut {
        node: u64, generation: u64, entry_valid: u64, attr_valid: u64,
        entry_valid_nsec: u32, attr_valid_nsec: u32, attr: Attr,
    }
    struct AttrOut { valid: u64, valid_nsec: u32, padding: u32, attr: Attr }
    struct SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64,
        atime: i64, mtime: i64, ctime: i64, atime_nsec: u32, mtime_nsec: u32, ctime_nsec: u32,
        mode: u32, unused4: u32, uid: u32, gid: u32, unused5: u32,
    }
    struct BatchForgetIn { count: u32, padding: u32 }
    struct ForgetOne { node: u64, lookups: u64 }
    struct MknodIn { mode: u32, rdev: u32, umask: u32, padding: u32 }
    struct MkdirIn { mode: u32, umask: u32 }
    struct Rename2In { new_dir: u64, flags: u32, padding: u32 }
    struct OpenIn { flags: u32, open_flags: u32 }
    struct CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    struct OpenOut { handle: u64, flags: u32, padding: u32 }
    struct ReleaseIn { handle: u64, flags: u32, release_flags: u32, lock_owner: u64 }
    struct FlushIn { handle: u64, unused: u64, lock_owner: u64 }
    struct FileLock { start: u64, end: u64, kind: i32, pid: u32 }
    struct LockIn { handle: u64, owner: u64, lock: FileLock, flags: u32, padding: u32 }
    struct IoctlIn { handle: u64, flags: u32, command: u32, arg: u64, in_size: u32, out_size: u32 }
    struct IoctlOut { result: i32, flags: u32, in_iovs: u32, out_iovs: u32 }
    struct TransferIn {
        handle: u64, offset: u64, size: u32, transfer_flags: u32,
        lock_owner: u64, flags: u32, padding: u32,
    }
    struct WriteOut { size: u32, padding: u32 }
    struct FsyncIn { handle: u64, flags: u32, padding: u32 }
    struct FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    struct LseekIn { handle: u64, offset: u64, whence: i32, padding: u32 }
    struct CopyIn {
        handle: u64, offset: u64, to_node: u64, to_handle: u64, to_offset: u64,
        length: u64, flags: u64,
    }
    struct StatfsOut {
        blocks: u64, free: u64, available: u64, files: u64, files_free: u64,
        block_size: u32, name_max: u32, fragment_size: u32, unused: [u32; 7],
    }
    struct XattrSize { size: u32, flags: u32 }
    struct Dirent { ino: u64, offset: u64, name_len: u32, kind: u32 }
}
