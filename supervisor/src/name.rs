//! Sandbox names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

const ADJECTIVES: &str = "able bold brave brisk calm clear cosy deft eager fair fond glad hardy jolly keen kind lively \
    lucky merry mild neat nimble plucky proud quick quiet shy snug steady sunny tidy witty";
const ANIMALS: &str = "badger beaver bison crane dingo egret ferret finch gecko heron ibex koala lemur llama lynx marten \
    moose newt otter owl panda puffin quail raven robin seal stoat tapir toad vole walrus wren";

/// A sandbox's name: safe as a file name, as a host name, and as a word in a shell command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// Returns the name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns a random name, such as `calm-otter`. `attempt` counts the names that were already
    /// taken. From the fifth attempt on, a number is added, so that names never run out.
    pub(crate) fn random(attempt: u32) -> Self {
        let pick = |words: &'static str| {
            fastrand::choice(words.split(' ').collect::<Vec<_>>()).unwrap_or_default()
        };
        let number = if attempt < 4 {
            String::new()
        } else {
            format!("-{}", fastrand::u32(..1_000_000))
        };
        Self(format!("{}-{}{number}", pick(ADJECTIVES), pick(ANIMALS)))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let has_valid_characters = text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let has_outer_hyphen = text.starts_with('-') || text.ends_with('-');
        if has_valid_characters && !has_outer_hyphen && (1..=63).contains(&text.len()) {
            Ok(Self(text))
        } else {
            Err(Error::BadName(text))
        }
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random names are valid. Paths and options are not.
    #[test]
    fn name_validation() {
        for word in ADJECTIVES
            .split(' ')
            .chain(ANIMALS.split(' '))
            .chain([Name::random(9).as_str()])
        {
            assert!(word.parse::<Name>().is_ok(), "{word:?}");
        }
        for text in ["", ".", "..", "a/b", "-f", "a b", "A", &"a".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
    }
}
