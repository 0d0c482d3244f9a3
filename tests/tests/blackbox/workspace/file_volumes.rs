//! Volumes that are single files, saved by renaming on either side.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belljar_tests::Scratch;

/// The host replaces the files by renaming, and the guest at once reads and writes the new ones.
#[test]
fn host_replaces_the_file() {
    let scratch = Scratch::new();
    scratch.host("mkdir ../etc; echo old | tee ../etc/conf ../etc/fixed inner");
    let script = "cat ~/conf /etc/fixed /inner; echo ready; read go
        cat ~/conf /etc/fixed; echo guest >>~/conf; echo guest >>/inner";
    let mut running = scratch
        .run()
        .args([
            "-v",
            "../etc/conf:/~/conf",
            "-v",
            "../etc/fixed:/etc/fixed:ro",
        ])
        .args(["-v", "inner:/inner"])
        .sh(script)
        .start();
    running.expect("ready");
    scratch.host("sed -i 's/old/new and longer/' ../etc/conf ../etc/fixed inner");
    running.write("\n");
    let seen = "old\nold\nold\nready\nnew and longer\nnew and longer\n";
    assert_eq!(running.finish().success(), seen);
    for path in ["../etc/conf", "inner"] {
        assert_eq!(scratch.read(path), "new and longer\nguest\n", "{path}");
    }
}

/// Programs that save by renaming give the same files as on the host, and leave the volumes'
/// directory alone.
#[test]
fn guest_saves_by_renaming() {
    let script = r#"
        cd "$1"; here=$OLDPWD
        step() { echo "$1: $(stat -c %a conf) $(cat conf)"; }
        sed -i 's/one/a longer line/' conf; step sed
        sed -i.bak 's/a longer line/two/' "$1/conf"; step backup; cat conf.bak; rm conf.bak
        perl -i -pe 's/two/three/' conf; step perl
        echo four >"$here/new"; chmod 600 "$here/new"; mv "$here/new" conf; step mv
        echo no >new; mv -n new conf || true; step kept; rm new
        python3 -c 'if 1:
            import os
            with open("new", "w") as file:
                file.write("written "); file.flush()
                os.replace("new", "conf")
                file.write("after the rename")'; step python
        : >conf; git config -f conf a.b c; git config -f conf a.d e; step git
        mkdir sub; echo other >sub/new; mv sub/new sub/conf; cat sub/conf; rm -r sub
        chmod 640 conf; sed -i s/c/f/ conf; step mode; ls -A"#;
    let native = Scratch::new();
    native.write("script", script);
    let expected = native.host(r#"mkdir ../d; echo one >../d/conf; sh -e script "$PWD/../d""#);

    let scratch = Scratch::new();
    scratch.write("script", script);
    scratch.host("mkdir ../d; echo one | tee ../d/conf ../d/canary ../fixed inner");
    let refusals = r#"
        sed -i s/one/inner/ /srv/app/inner
        cd /data; echo lost >new
        mv new /srv/app/fixed 2>/dev/null || echo read-only
        (exec 3>>new; mv new conf 2>&1 | grep -o busy)
        rm conf 2>&1 | grep -o busy"#;
    let ran = scratch
        .run()
        .args(["-v", "../d/conf:/data/conf", "-v", "inner:/srv/app/inner"])
        .args(["-v", "../fixed:/srv/app/fixed:ro"])
        .sh(&format!("sh -e script /data; {refusals}"))
        .output();
    assert_eq!(ran.success(), format!("{expected}read-only\nbusy\nbusy\n"));
    assert_eq!(scratch.read("../d/conf"), native.read("../d/conf"));
    assert_eq!(
        fs::metadata(scratch.outside("d/conf")).unwrap().mode(),
        0o100640
    );
    assert_eq!(
        scratch.host("ls -A ../d; cat ../d/canary ../fixed inner"),
        "canary\nconf\none\none\ninner\n"
    );
}
