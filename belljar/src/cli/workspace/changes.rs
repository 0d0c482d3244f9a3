//! What `belljar diff` prints, in any format. Each patch is computed only as it is printed.

use belljar::workspace::{Change, Error, Held, LandedChange, LandedChanges, Patch, Pending};

pub struct Changes<'a> {
    /// `None` if the sandbox has been removed. Nothing is pending then.
    pub held: Option<&'a Held>,
    pub pending: &'a Pending,
    /// The changes that have reached the host's files, if those were asked for.
    pub landed: Option<&'a LandedChanges<'a>>,
}

impl Changes<'_> {
    pub fn held(&self) -> impl Iterator<Item = Result<(&Change, Patch), Error>> {
        let changes = self.pending.changes.iter();
        changes.filter_map(|change| Some(self.held?.patch(change).map(|patch| (change, patch))))
    }

    pub fn landed(&self) -> impl Iterator<Item = (&LandedChange, Patch)> {
        let landed = self.landed.into_iter();
        landed.flat_map(|all| all.changes.iter().map(|change| (change, all.patch(change))))
    }
}
