//! The Dockerfile instruction `ADD`, with the sources that need no guest.

use belljar_tests::mocks::{Mock, reply};

use super::{StoredImage, build, build_on_small, user};
use crate::images::fixtures::{Layer, digest, gzip};

/// An archive is known by its content. It unpacks to what the host's tar was given.
#[test]
fn archives_are_unpacked() {
    let user = user();
    user.host(
        "mkdir -p tree/lib; cd tree; echo a >lib/a; chmod 640 lib/a; ln lib/a twin; ln -s lib/a link
         truncate -s 64K holes; echo end >>holes; truncate -s 128K holes
         tar -cSf ../plain --owner=7 --group=8 --sort=name .; cd ..; echo text >fake.tar.gz
         gzip -k plain; busybox bzip2 -k plain; xz -k plain",
    );
    for name in ["plain", "plain.gz", "plain.bz2", "plain.xz"] {
        let layer = build_on_small(&user, &format!("ADD {name} /new")).top_layer();
        assert_eq!(layer["new/lib/a"], "640 7:8 a", "{name}");
        assert_eq!(layer["new/twin"], "640 7:8 new/lib/a");
        assert_eq!(layer["new/link"], "777 7:8 lib/a");
        assert!(layer["new/holes"].ends_with(&user.read("tree/holes")));
    }
    for (instruction, names) in [
        ("ADD plain fake* /", "fake.tar.gz holes link twin usr/lib/a"),
        ("ADD --unpack=false plain /", "plain"),
        ("COPY plain /", "plain"),
        ("ADD tree/lib /etc", "etc/a"),
    ] {
        let found = build_on_small(&user, instruction).top_layer_names();
        assert_eq!(found, names, "{instruction}");
    }
    let owned = build_on_small(&user, "ADD --chown=app plain /new").top_layer();
    assert_eq!(owned["new/lib/a"], "640 500:600 a");

    user.write("deleter", Layer::default().file("etc/.wh.passwd", "").tar());
    user.write("climber", Layer::default().file("../etc/passwd", "").tar());
    user.host("head -c 3000 plain >cut");
    for (name, cause) in [
        ("deleter", "would delete a file"),
        ("climber", "has a `..`"),
        ("cut", "cannot copy \"cut\""),
    ] {
        let ran = build(&user, &format!("FROM small\nADD {name} /new/")).output();
        ran.assert_refused(&["Dockerfile:2: ADD", cause]);
    }
}

/// Each request of a download passes the policy, after a redirect too.
#[test]
fn urls_go_through_the_proxy() {
    let user = user();
    let mock = Mock::start(|request| match request.path.as_str() {
        "/moved" => reply(302, &[("location", "https://other.test/a%20b.txt")], ""),
        "/files.tgz" => reply(200, &[], gzip(&Layer::default().file("in", "1").tar())),
        "/none" => reply(404, &[], ""),
        _ => reply(200, &[], "content"),
    });
    let add = |arguments: &str, allowed: &[&str]| {
        let command = build(&user, &format!("FROM small\nADD {arguments}"));
        let command = mock.route(&["files.test", "other.test"], command);
        let flags = allowed.iter().map(|host| format!("--allow={host}"));
        command.args(flags).output()
    };
    let layer = |arguments: &str| {
        let id = add(arguments, &["files.test", "other.test", "files.test:8443"]).success();
        StoredImage::find(&user, &id).top_layer()
    };

    add("https://files.test/a /", &[]).assert_refused(&["Dockerfile:2", "--allow files.test"]);
    assert_eq!(mock.connections(), 0);
    add("https://files.test/moved /", &["files.test"]).assert_refused(&["--allow other.test"]);
    assert_eq!(mock.seen().len(), 1);
    add("http://files.test/none /", &["files.test"]).assert_refused(&["answered 404"]);

    assert_eq!(
        layer("https://files.test/moved /")["moved"],
        "600 0:0 content"
    );
    assert!(layer("https://files.test:8443/a%20b?q=1 /etc").contains_key("etc/a b"));
    assert_eq!(
        layer("--chmod=755 http://files.test/a /b")["b"],
        "755 0:0 content"
    );
    assert!(layer("https://files.test/files.tgz /").contains_key("files.tgz"));
    assert!(layer("--unpack https://files.test/files.tgz /").contains_key("in"));

    let wrong = format!("--checksum={} https://files.test/a /", digest(b"other"));
    add(&wrong, &["files.test"]).assert_refused(&["another checksum"]);
    let pinned = format!("--checksum={} https://files.test/a /", digest(b"content"));
    assert_eq!(layer(&pinned)["a"], "600 0:0 content");
    let requests = mock.seen().len();
    assert_eq!(layer(&pinned)["a"], "600 0:0 content");
    assert_eq!(mock.seen().len(), requests);
}
