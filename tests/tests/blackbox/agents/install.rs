//! Installing a coding agent's npm packages from the user's own registry.
//!
//! A recipe is a file that says how to install, sign in and start a coding agent.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::{Arc, OnceLock};

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, tools};
use serde_json::json;

use super::write_recipe;

const RECIPE: &str = r#"
command = ["tool", "--bold"]
version = "1.0.0"
releases = "tool"
npm.tool.package = "tool@{version}"
programs.tool = ["/opt/belljar/tool/bin/tool"]
"#;

/// Starts an npm registry with `tool@1.0.0`, and configures the user's npm for it. If any install
/// script of the package runs, it creates the file `ran` next to the workspace.
fn start_registry(scratch: &Scratch) -> Mock {
    let mark = format!("touch {}", scratch.outside("ran").display());
    let scripts = json!({ "prepare": mark, "prepack": mark, "postinstall": mark });
    let mut manifest = json!({ "name": "tool", "version": "1.0.0", "scripts": scripts });
    scratch.write("../package/package.json", manifest.to_string());
    scratch.write("../package/bin/tool", "#!/bin/sh\necho \"tool $*\"");
    let sum = scratch.host(
        "cd ..; chmod +x package/bin/tool; tar -czf tool.tgz package; sha1sum < tool.tgz | cut -c-40",
    );
    let tarball = fs::read(scratch.outside("tool.tgz")).unwrap();
    let index = Arc::new(OnceLock::<String>::new());
    let served = Arc::clone(&index);
    let mock = Mock::start(move |request| match request.path.as_str() {
        "/tool" => reply(200, &[], served.wait().clone()),
        "/tool.tgz" => reply(200, &[], tarball.clone()),
        _ => reply(404, &[], "{}"),
    });
    let url = format!("http://127.0.0.1:{}", mock.port);
    manifest["dist"] = json!({ "tarball": format!("{url}/tool.tgz"), "shasum": sum.trim() });
    let tags = json!({ "latest": "1.0.0" });
    let all = json!({ "name": "tool", "dist-tags": tags, "versions": { "1.0.0": manifest } });
    index.set(all.to_string()).unwrap();
    scratch.write(scratch.home.join(".npmrc"), format!("registry={url}/"));
    mock
}

/// A coding agent installs on an image that has only a shell, and a second start installs nothing.
/// Install scripts do not run, and the workspace's `.npmrc` is ignored.
#[test]
fn installed_once_on_minimal_image() {
    let scratch = Scratch::new();
    let registry = start_registry(&scratch);
    let workspace_registry = Mock::text("");
    write_recipe(&scratch, RECIPE);
    scratch.write(
        ".npmrc",
        format!("registry=http://127.0.0.1:{}/", workspace_registry.port),
    );
    scratch.host("mkdir -p ../root/bin ../cache/belljar; cp /bin/busybox ../root/bin/sh; tar -C ../root -cf ../root.tar .");
    let kernels = tools::cache_home().join("belljar/kernels");
    symlink(kernels, scratch.outside("cache/belljar/kernels")).unwrap();
    let run = |agent: &str| {
        let run = scratch
            .run()
            .env("XDG_CACHE_HOME", scratch.outside("cache"));
        run.args(["--image=../root.tar", agent, "--", "a b"])
            .output()
    };
    let cache = || {
        scratch.host("cd ../cache/belljar; find images packages -type f -printf '%i %p\n' | sort")
    };

    run("mine@2.0.0").assert_refused(&["cannot fetch tool@2.0.0", "no such version"]);
    let first = run("mine@latest");
    assert_eq!(first.success(), "tool --bold a b\n");
    first.assert_stderr(&["Fetching tool@1.0.0"]);
    assert!(!scratch.outside("ran").exists() && workspace_registry.connections() == 0);

    let before = (cache(), registry.seen().len());
    let second = run("mine");
    assert_eq!(second.success(), "tool --bold a b\n");
    assert!(!second.stderr.contains("Fetching"), "{}", second.stderr);
    assert_eq!((cache(), registry.seen().len()), before);
}
