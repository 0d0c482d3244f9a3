//! Killing `belljar apply` and `belljar image import`. `apply` writes a sandbox's held changes (the
//! guest's writes that were kept from the host) to the workspace.

use std::fs;
use std::time::Instant;

use belljar_tests::Scratch;
use serde_json::json;

use super::Phase;
use crate::images::User;
use crate::images::fixtures::{Layer, TestImage};
use crate::workspace::held;

/// The number of files that are changed, and also of those removed and of those added.
const FILES: usize = 60;

/// Runs a guest that makes held changes, and times one `belljar apply`. Returns the phase that
/// restores those changes and kills an `apply`. After that, each file must be wholly old or new,
/// and a second `apply` must finish the job.
pub fn apply() -> Phase {
    let scratch = Scratch::new();
    for number in 0..FILES {
        scratch.write(format!(".vscode/changed{number}"), "old\n");
        scratch.write(format!(".idea/removed{number}"), "old\n");
    }
    scratch.guest("for file in .vscode/*; do echo new >$file; done; rm -r .idea; mkdir .zed; cp -r .vscode .zed/added");
    let name = scratch.sandboxes()[0]["name"].as_str().unwrap().to_owned();
    scratch.host("mkdir ../saved; cp -a ../state ../project ../saved");
    let contents = |scratch: &Scratch| scratch.host("find . | sort; grep -r '' . | sort");
    let began = Instant::now();
    scratch.belljar(["apply", &name]).output().success();
    let duration = began.elapsed();
    let applied = contents(&scratch);

    Box::new(move |fault| {
        scratch.host("find . ../state -mindepth 1 -delete; cp -a ../saved/* ..");
        let running = fault.belljar(&scratch, &["apply", &name]).start();
        let killed = fault.kill_victim(running.pid(), duration);
        let was_killed = running.finish().code == -9;
        fault.assert_nothing_runs();
        for number in 0..FILES {
            assert!(
                ["old\n", "new\n"].contains(&&*scratch.read(format!(".vscode/changed{number}")))
            );
        }
        scratch.belljar(["apply", &name]).output().success();
        assert_eq!(contents(&scratch), applied);
        assert_eq!(held(&scratch, &name), [""; 0]);
        if was_killed { killed } else { None }
    })
}

/// Times one `belljar image import`, and returns the phase that kills another. After that, the
/// image must be complete or absent, and a second import must work.
pub fn import() -> Phase {
    let user = User::new();
    let layer = |layer| {
        let content = |number: usize| format!("{layer} {number}\n").repeat(number);
        (0..500).fold(Layer::default(), |tar, number| {
            tar.file(&format!("{layer}/{number}"), content(number))
        })
    };
    let image = TestImage::new((0..3).map(layer), json!({}));
    let layout = image.layout().write(&user.outside("layout"));
    let root = user
        .cache()
        .join("images")
        .join(&image.id()["sha256:".len()..])
        .join("root.erofs");
    let began = Instant::now();
    user.image(["import", &layout, "--tag=app"])
        .output()
        .success();
    let duration = began.elapsed();
    let whole = fs::read(&root).unwrap();

    Box::new(move |fault| {
        user.image(["rm", "app"]).output().success();
        assert_eq!(user.entries("images"), 0);
        let import = || user.own(fault.belljar(&user, &["image", "import", &layout, "--tag=app"]));
        let running = import().start();
        let killed = fault.kill_victim(running.pid(), duration);
        let was_killed = running.finish().code == -9;
        fault.assert_nothing_runs();
        assert!(user.images().is_empty() || fs::read(&root).unwrap() == whole);
        assert_eq!(user.entries("tmp"), 0);
        import().output().success();
        assert!(fs::read(&root).unwrap() == whole);
        assert_eq!(["tmp", "images"].map(|folder| user.entries(folder)), [0, 1]);
        if was_killed { killed } else { None }
    })
}
