//! The value of a `--chmod`, in octal or in the symbols of chmod(1).

use std::fmt;

use super::Error as BuildError;

#[derive(Clone)]
pub(super) enum Chmod {
    Octal(u32),
    /// Such as `u+x,go=rX`.
    Symbolic(String),
}

impl Chmod {
    pub fn parse(text: String) -> Result<Self, BuildError> {
        match u32::from_str_radix(&text, 8) {
            Ok(mode) if mode <= 0o7777 => Ok(Self::Octal(mode)),
            _ if apply_symbols(&text, 0, false).is_some() => Ok(Self::Symbolic(text)),
            _ => Err(BuildError::InvalidMode(text)),
        }
    }

    /// Returns the new mode of a file or a directory that has `mode`.
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        match self {
            Self::Octal(new) => *new,
            Self::Symbolic(text) => apply_symbols(text, mode, is_directory).unwrap_or(mode),
        }
    }
}

/// This is part of a cache key, in which an octal mode is a plain number.
impl fmt::Debug for Chmod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Octal(mode) => mode.fmt(formatter),
            Self::Symbolic(text) => text.fmt(formatter),
        }
    }
}

/// Applies each clause of `text` to `mode`. Returns `None` if a clause is malformed.
fn apply_symbols(text: &str, mut mode: u32, is_directory: bool) -> Option<u32> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    for clause in text.split(',') {
        let (who, actions) = clause.split_at(clause.find(OPERATORS)?);
        let mut mask = if who.is_empty() { 0o7777 } else { 0 };
        for letter in who.chars() {
            mask |= match letter {
                'u' => 0o4700,
                'g' => 0o2070,
                'o' => 0o1007,
                'a' => 0o7777,
                _ => return None,
            };
        }
        let lists = actions.split(OPERATORS).skip(1);
        for (operator, letters) in actions.matches(OPERATORS).zip(lists) {
            let mut bits = 0;
            for letter in letters.chars() {
                bits |= match letter {
                    'r' => 0o444,
                    'w' => 0o222,
                    'X' if !is_directory && mode & 0o111 == 0 => 0,
                    'x' | 'X' => 0o111,
                    's' => 0o6000,
                    't' => 0o1000,
                    'u' => (mode >> 6 & 7) * 0o111,
                    'g' => (mode >> 3 & 7) * 0o111,
                    'o' => (mode & 7) * 0o111,
                    _ => return None,
                };
            }
            mode = match operator {
                "+" => mode | (bits & mask),
                "-" => mode & !(bits & mask),
                _ => (mode & !mask) | (bits & mask),
            };
        }
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn agrees_with_chmod() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["u+x", "a-w", "u=rwX,go=rX", "g=u,o-r+t", "ug+s", "go="] {
            for before in [0o644, 0o750] {
                fs::set_permissions(&file, fs::Permissions::from_mode(before)).unwrap();
                let chmod = Command::new("chmod").arg(text).arg(file.path()).status();
                assert!(chmod.unwrap().success());
                let expected = fs::metadata(&file).unwrap().permissions().mode() & 0o7777;
                let mode = Chmod::parse(text.into()).unwrap().apply(before, false);
                assert_eq!(mode, expected, "{text} on {before:o}");
            }
        }
        for text in ["", "x", "u+y", "z+x", "17777", "u+x,"] {
            assert!(Chmod::parse(text.into()).is_err(), "{text}");
        }
    }
}
