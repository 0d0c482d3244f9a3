//! The next steps for the errors of back ends, kernels, images and held changes (a guest's writes
//! that wait for `belljar apply`).

use belljar_sandbox::ErrorReport;

/// Returns advice on what to do about the error, or `None` if this file has none for its code.
pub(super) fn next_step(report: &ErrorReport) -> Option<String> {
    let step = match report.code.as_str() {
        // Back ends.
        "cpus_out_of_range" | "firecracker_too_many_cpus" => "Pass --cpus with a number in it",
        "memory_out_of_range" => "Pass --memory with a size in it",
        "boot_files_too_large" => "Raise --memory",
        "kvm_unusable" => "Or pass --vmm qemu, to emulate the guest",
        "qemu_not_found" => "Install QEMU (qemu-system-x86 on Debian), or run `belljar setup`",
        "jail_unavailable" => "To run without it, pass --no-jail",

        // Kernels and images.
        "kernel_unavailable" => "Choose another with --kernel stock or --kernel PATH",
        "kernel_file_invalid" => "Use --kernel stock, or a kernel built with CONFIG_PVH=y",
        "disk_size_invalid" => "Pass --disk with a size in it",
        "image_not_found" => "To list the stored images: belljar image ls",

        // Held changes.
        "nothing_held" => "`belljar diff --stat` lists the held changes",
        "held_limit_exceeded" => "Drop some with `belljar discard NAME PATH`",
        "apply_conflict" => {
            "Keep the host's version with `belljar discard NAME PATH`, or the guest's with \
             `belljar apply --force NAME PATH`"
        }
        "changed_since_diff" => "Review it again with `belljar diff` first",
        "change_not_shown" => {
            "See every change with `belljar diff NAME`, or name the ones to apply: \
             `belljar apply NAME PATH`"
        }
        "database_in_use" => "Stop that program, on the host or in the sandbox, and try again",
        "database_mismatch" => {
            "Name both files, or first run `sqlite3 FILE .tables` on the side that has the second \
             one. To keep the host's version: `belljar discard NAME PATH...`"
        }
        "apply_interrupted" => "Run `belljar apply` again to finish it",
        "fast_forward_refused" => {
            "Nothing was applied. Leave out --ff, or use `belljar apply --branch BRANCH NAME`"
        }
        "branch_not_moved" => "Try again with `belljar apply --ff NAME`",
        "shared_directory_missing" => {
            "Move it back, or give its new path with `belljar relocate NAME DIR`, and --from OLD \
             if it is not the workspace"
        }
        "workspace_not_a_repository" => "Leave out --branch",

        // Journals.
        "checkpoint_not_found" => "`belljar history NAME` lists the checkpoints",
        "nothing_recorded" => "`belljar diff --all --stat NAME` lists the changes",
        "undo_conflict" => {
            "Pass --keep-mine to restore the rest, or --force to overwrite those too, which can be \
             undone"
        }
        "recorded_directory_gone" => "Move it back, or run `belljar relocate NAME DIR`",
        "undo_interrupted" => "Remove the cause, and run the same command again",

        "policy_mode_forbidden" => "`--mode learn` also records what a run needs",
        _ => return None,
    };
    Some(step.into())
}
