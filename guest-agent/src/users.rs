//! Looks up users and groups in the image's `/etc/passwd` and `/etc/group`.
//!
//! The files are parsed here because a static binary cannot use the C library's name service (NSS).

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use tracing::warn;

pub const PASSWD: &str = "/etc/passwd";
pub const GROUPS: &str = "/etc/group";

/// The identity that a process runs as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The primary group, followed by the supplementary groups.
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Looks up `USER[:GROUP]`, where each part is a name or a number. Fails for a name that the
    /// image lacks, except `root`. An unknown numeric user gets group 0 and the home `/`.
    pub fn find(spec: &str) -> Result<Self> {
        Self::resolve(spec, &read_table(PASSWD), &read_table(GROUPS))
    }

    /// Resolves `spec` against the texts of `/etc/passwd` and `/etc/group`.
    ///
    /// As in the OCI image spec, a user has supplementary groups only if `spec` names no group.
    fn resolve(spec: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user_spec, group_spec) = match spec.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (spec, None),
        };
        let mut user = match Self::from_passwd(user_spec, passwd) {
            Some(user) => user,
            None if matches!(user_spec, "root" | "0") => Self::new("root", 0, 0, "/root"),
            None => Self::new(user_spec, parse_id(user_spec, "user")?, 0, "/"),
        };

        if let Some(group) = group_spec {
            user.gid = resolve_group(group, groups)?;
            user.groups = vec![user.gid];
        } else {
            user.groups.extend(supplementary_groups(&user.name, groups));
        }
        Ok(user)
    }

    fn new(name: &str, uid: u32, gid: u32, home: &str) -> Self {
        Self {
            name: name.into(),
            uid,
            gid,
            groups: vec![gid],
            home: home.into(),
        }
    }

    /// Returns the first well-formed entry of `passwd` whose name or id is `user`.
    fn from_passwd(user: &str, passwd: &str) -> Option<Self> {
        rows(passwd).find_map(|row| match row[..] {
            [name, _, uid, gid, _, home, ..] if name == user || uid == user => {
                Some(Self::new(name, uid.parse().ok()?, gid.parse().ok()?, home))
            }
            _ => None,
        })
    }
}

/// Returns the id of `group`, which is either a name in the table `groups` or a number.
fn resolve_group(group: &str, groups: &str) -> Result<u32> {
    if let Some(row) = rows(groups).find(|row| row[0] == group)
        && let Some(gid) = row.get(2)
        && let Ok(gid) = gid.parse()
    {
        return Ok(gid);
    }
    parse_id(group, "group")
}

/// Returns the ids of the groups that list `user` as a member.
fn supplementary_groups(user: &str, groups: &str) -> Vec<u32> {
    let mut ids = Vec::new();
    for row in rows(groups) {
        if let [_, _, gid, members] = row[..]
            && members.split(',').any(|member| member == user)
            && let Ok(gid) = gid.parse()
        {
            ids.push(gid);
        }
    }
    ids
}

/// Returns the text of the file at `path`, or an empty text if the image has no such file.
pub fn read_table(path: &str) -> String {
    match fs::read(path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => {
            if error.kind() != ErrorKind::NotFound {
                warn!(%error, path, "ignoring a file that cannot be read");
            }
            String::new()
        }
    }
}

/// Splits each line of `table` into its colon-separated fields.
pub fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

/// Parses a numeric id. `kind` is `user` or `group`, for the error message.
fn parse_id(text: &str, kind: &str) -> Result<u32> {
    // `u32::MAX` is -1, which is not a valid id: system calls take it to mean "leave unchanged".
    let id = text.parse().ok().filter(|id| *id != u32::MAX);
    id.with_context(|| {
        format!("the image has no {kind} `{text}`. Name one that it has, or give a number")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the user id, the groups and the home that `spec` resolves to.
    fn resolve(spec: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "broken\nana:x:1000:1001::/home/ana:/bin/sh\n";
        let user = User::resolve(spec, passwd, "ana:x:1001:\nsudo:x:27:bo,ana\nstaff:x:50:\n")?;
        Ok((user.uid, user.groups, user.home))
    }

    #[test]
    fn follows_the_oci_image_spec() {
        assert_eq!(
            resolve("ana").unwrap(),
            (1000, vec![1001, 27], "/home/ana".into())
        );
        assert_eq!(resolve("1000").unwrap(), resolve("ana").unwrap());
        assert_eq!(
            resolve("ana:staff").unwrap(),
            (1000, vec![50], "/home/ana".into())
        );
        assert_eq!(resolve("7:8").unwrap(), (7, vec![8], "/".into()));
        assert_eq!(resolve("root").unwrap(), (0, vec![0], "/root".into()));
    }

    /// An unknown name must never fall back to root.
    #[test]
    fn unknown_name_is_an_error() {
        for spec in ["bo", "ana:wheel", "", "-1", "4294967295"] {
            assert!(resolve(spec).is_err(), "{spec}");
        }
    }
}
