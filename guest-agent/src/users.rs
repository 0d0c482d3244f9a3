//! Users and groups, from the image's own files. A static binary has no name service.

use std::fs;

use anyhow::{Context, Result};

/// Whom a process runs as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Looks up `USER[:GROUP]`, each a name or a number.
    pub fn find(spec: &str) -> Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::resolve(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user, group) = spec
            .split_once(':')
            .map_or((spec, None), |(user, group)| (user, Some(group)));
        let listed = rows(passwd).find_map(|row| match row[..] {
            [name, _, uid, gid, _, home, ..] if name == user || uid == user => {
                Some((name, uid.parse().ok()?, gid.parse().ok()?, home))
            }
            _ => None,
        });
        let (name, uid, mut gid, home) = match listed {
            Some(listed) => listed,
            None if matches!(user, "root" | "0") => ("root", 0, 0, "/root"),
            None => (user, number(user, "user")?, 0, "/"),
        };
        let mut memberships = Vec::new();
        if let Some(group) = group {
            let listed = rows(groups)
                .find(|row| row[0] == group)
                .and_then(|row| row.get(2)?.parse().ok());
            gid = listed.map_or_else(|| number(group, "group"), Ok)?;
        } else {
            memberships.extend(rows(groups).filter_map(|row| match row[..] {
                [_, _, gid, members] if members.split(',').any(|member| member == name) => {
                    gid.parse::<u32>().ok()
                }
                _ => None,
            }));
        }
        memberships.insert(0, gid);
        Ok(Self {
            name: name.into(),
            uid,
            gid,
            groups: memberships,
            home: home.into(),
        })
    }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

fn number(text: &str, kind: &str) -> Result<u32> {
    let id = text.parse().ok().filter(|id| *id != u32::MAX);
    id.with_context(|| {
        format!("the image has no {kind} `{text}`. Name one that it has, or give a number")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(spec: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "broken\nana:x:1000:1001::/home/ana:/bin/sh\n";
        let user = User::resolve(spec, passwd, "ana:x:1001:\nsudo:x:27:bo,ana\nstaff:x:50:\n")?;
        Ok((user.uid, user.groups, user.home))
    }

    #[test]
    fn users_resolve_as_the_oci_image_spec_says() {
        assert_eq!(
            check("ana").unwrap(),
            (1000, vec![1001, 27], "/home/ana".into())
        );
        assert_eq!(check("1000").unwrap(), check("ana").unwrap());
        assert_eq!(
            check("ana:staff").unwrap(),
            (1000, vec![50], "/home/ana".into())
        );
        assert_eq!(check("7:8").unwrap(), (7, vec![8], "/".into()));
        assert_eq!(check("root").unwrap(), (0, vec![0], "/root".into()));
    }

    #[test]
    fn an_unknown_name_is_an_error_and_never_root() {
        for spec in ["bo", "ana:wheel", "", "-1", "4294967295"] {
            assert!(check(spec).is_err(), "{spec}");
        }
    }
}
