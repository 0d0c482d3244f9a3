//! What one kind of manifest says about the directory that it is in.

/// What is needed to build and test the project in one directory.
#[derive(Default)]
pub(super) struct Findings {
    /// The commands that install, build and test it, in that order.
    pub commands: Vec<Vec<String>>,
    /// The tools of those commands, each with the file that calls for it. A tool's own markers are
    /// found elsewhere, so this has package managers, build tools and compilers.
    pub tools: Vec<(String, &'static str)>,
    /// The patterns of its caches and intermediate files, beyond those that are local by default.
    /// One that starts with `/` starts at the directory.
    pub local: Vec<String>,
    /// The ports of its development servers, each with the file that calls for it.
    pub ports: Vec<(u16, &'static str)>,
}

impl Findings {
    /// Adds a command whose words are separated by spaces.
    pub fn command(&mut self, words: &str) {
        self.commands
            .push(words.split(' ').map(String::from).collect());
    }

    pub fn tool(&mut self, tool: &str, file: &'static str) {
        self.tools.push((tool.into(), file));
    }

    pub fn local(&mut self, patterns: &[&str]) {
        self.local.extend(patterns.iter().map(|&it| it.into()));
    }
}
