//! The event for masked files, which the guest reads with placeholders for their secrets.

use belljar_share::MaskedFile;

use crate::event::RunEvent;

impl From<Vec<MaskedFile>> for RunEvent {
    fn from(files: Vec<MaskedFile>) -> Self {
        let mut masked = Vec::new();
        let mut unparsable = Vec::new();
        for file in files {
            let path = file.path.to_string_lossy().into_owned();
            match file.problem {
                Some(problem) => unparsable.push((path, problem)),
                None => masked.push(path),
            }
        }
        Self::FilesMasked { masked, unparsable }
    }
}
