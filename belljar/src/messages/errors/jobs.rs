//! The next steps for the errors of jobs and runners.

use belljar_sandbox::ErrorReport;

use super::did_you_mean;

/// What to do with a job's working copy that was kept.
pub(crate) const KEPT_COPY_ADVICE: &str =
    "Run git there only through `belljar run`. To delete it: belljar prune --jobs";

/// Returns advice on what to do about the error, or `None` if this file has none for it.
pub(super) fn next_step(report: &ErrorReport) -> Option<String> {
    let detail = |name| report.details.get(name);
    let step = match report.code.as_str() {
        "result_directory_not_empty" => "Give --out a new directory".into(),
        "job_result_not_written" => KEPT_COPY_ADVICE.into(),
        // The usual advice, to put a command after `--`, does not apply to a job's file.
        "recipe_not_found" if detail("job_file").is_some() => match did_you_mean(report) {
            Some(question) => question,
            None => format!("Choose one of {}", detail("known")?),
        },
        _ => return None,
    };
    Some(step)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use belljar_jobs::job::Job;
    use belljar_sandbox::{Diagnostic, Dirs};

    use crate::messages;

    /// An unknown recipe in a job's file keeps its code, and the message suggests or lists names.
    #[test]
    fn unknown_recipe_in_job_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("job.toml");
        for (recipe, expected) in [
            ("claud", "Did you mean claude?"),
            ("nobody", "Choose one of "),
        ] {
            fs::write(&path, format!("recipe = '{recipe}'")).unwrap();
            let error = Job::read_with(&Dirs::from_env().unwrap(), &path).unwrap_err();
            assert_eq!(error.code(), "recipe_not_found");
            let text = messages::error(&error.report());
            assert!(text.contains("job.toml:1:10: there is no recipe"), "{text}");
            assert!(text.contains(expected) && !text.contains("`--`"), "{text}");
        }
    }
}
