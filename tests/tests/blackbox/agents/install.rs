//! An agent's packages, from a registry of the user's choice.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::{Arc, OnceLock};

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, tools};
use serde_json::json;

use super::recipe;

const AGENT: &str = r#"
command = ["tool", "--bold"]
version = "1.0.0"
releases = "tool"
npm.tool.package = "tool@{version}"
programs.tool = ["/opt/belljar/tool/bin/tool"]
"#;

/// Serves version 1.0.0 of `tool`, whose install scripts would each leave a file beside the workspace.
fn registry(scratch: &Scratch) -> Mock {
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

#[test]
fn an_agent_is_installed_on_an_image_with_only_a_shell_and_a_second_start_installs_nothing() {
    let scratch = Scratch::new();
    let (registry, planted) = (registry(&scratch), Mock::text(""));
    recipe(&scratch, AGENT);
    scratch.write(
        ".npmrc",
        format!("registry=http://127.0.0.1:{}/", planted.port),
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

    run("mine@2.0.0").refused(&["cannot fetch tool@2.0.0", "no such version"]);
    let first = run("mine@latest");
    assert_eq!(first.success(), "tool --bold a b\n");
    first.said(&["Fetching tool@1.0.0"]);
    assert!(!scratch.outside("ran").exists() && planted.connections() == 0);

    let before = (cache(), registry.seen().len());
    let second = run("mine");
    assert_eq!(second.success(), "tool --bold a b\n");
    assert!(!second.stderr.contains("Fetching"), "{}", second.stderr);
    assert_eq!((cache(), registry.seen().len()), before);
}
