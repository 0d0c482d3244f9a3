//! What jobs and runners store, for an [`Inventory`].

use belljar_sandbox::usage::{Inventory, Kind, entries};
use belljar_sandbox::{Dirs, Result, real_path};

use crate::runner::{AUDIT_LOGS, CACHES};
use crate::workdir::{JOBS, RUNNERS, WORK_DIR, WORKSPACE};

/// Adds the working directories of jobs and runners, and the runners' caches and audit logs.
pub fn add_jobs_to_inventory(inventory: &mut Inventory, dirs: &Dirs) -> Result<()> {
    // A job's sandbox has the real path of its workspace.
    let work_dir = real_path(&dirs.state.with_file_name(WORK_DIR));
    for (kind, name) in [(Kind::JobCopy, JOBS), (Kind::RunnerWorkspace, RUNNERS)] {
        for path in entries(&work_dir.join(name))? {
            inventory.add(kind, Some(&path.join(WORKSPACE)), None, &path);
        }
    }
    inventory.add(Kind::Other, None, None, &work_dir);

    for (kind, name) in [
        (Kind::RunnerCaches, CACHES),
        (Kind::RunnerAuditLogs, AUDIT_LOGS),
    ] {
        let path = dirs.state.join(name);
        if !entries(&path)?.is_empty() {
            inventory.add(kind, None, None, &path);
        }
    }
    Ok(())
}
