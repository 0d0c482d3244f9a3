//! Git LFS against a loopback server, and filters that cannot run.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use belljar_tests::mocks::{Mock, RecordedRequest, Reply, git_backend, reply};
use serde_json::{Value, json};

use crate::git::with_identity;
use crate::network::forge;
use crate::workspace::held;

const TOKEN: &str = "tok_madeUpMadeUpMadeUp0123456789";
/// The `Authorization` header for `x-access-token:TOKEN`.
const LOGIN: &str = "Basic eC1hY2Nlc3MtdG9rZW46dG9rX21hZGVVcE1hZGVVcE1hZGVVcDAxMjM0NTY3ODk=";

/// What `git lfs install` writes.
const FILTER: &str = "git config --global filter.lfs.clean 'git-lfs clean -- %f'
    git config --global filter.lfs.smudge 'git-lfs smudge -- %f'
    git config --global filter.lfs.process 'git-lfs filter-process'
    git config --global filter.lfs.required true";

type Objects = Mutex<HashMap<String, Vec<u8>>>;

/// Answers a request for `path` beneath `info/lfs/`, by LFS's batch API and its basic transfers.
fn lfs_backend(objects: &Objects, path: &str, request: &RecordedRequest) -> Reply {
    let mut objects = objects.lock().unwrap();
    match (request.method.as_str(), path.strip_prefix("objects/")) {
        ("POST", Some("batch")) => {
            let mut batch: Value = serde_json::from_slice(&request.body).unwrap();
            let operation = batch["operation"].as_str().unwrap().to_owned();
            for object in batch["objects"].as_array_mut().unwrap() {
                let oid = object["oid"].as_str().unwrap();
                let href = format!("https://git.test/me/app.git/info/lfs/objects/{oid}");
                object["actions"] = json!({ &operation: { "href": href } });
            }
            let body = json!({ "objects": batch["objects"] }).to_string();
            let media_type = [("content-type", "application/vnd.git-lfs+json")];
            reply(200, &media_type, body)
        }
        ("PUT", Some(oid)) => {
            objects.insert(oid.into(), request.body.clone());
            reply(200, &[], "")
        }
        ("GET", Some(oid)) => reply(200, &[], objects[oid].clone()),
        _ => reply(404, &[], ""),
    }
}

/// A changed file is committed as a pointer, pushed through an SSH remote's address with a token
/// that the guest does not have, and downloaded again by a clone.
#[test]
fn commit_push_and_clone() {
    let scratch = with_identity();
    let root = forge(&scratch);
    let objects = Arc::<Objects>::default();
    let stored = Arc::clone(&objects);
    let mock = Mock::start(move |request| {
        if request.header("authorization") != LOGIN {
            return reply(401, &[("www-authenticate", "Basic realm=git")], "");
        }
        match request.path.split_once("/info/lfs/") {
            Some((_, path)) => lfs_backend(&stored, path, request),
            None => git_backend(&root, request),
        }
    });
    scratch.host(&format!(
        "git remote add origin git@git.test:me/app.git
         echo '*.bin filter=lfs -text' > .gitattributes; touch big.bin; git add .; git commit -qm empty
         head -c 300000 /dev/urandom > big.bin; {FILTER}"
    ));
    let run = mock.route(&["git.test"], scratch.run()).env("T", TOKEN);
    run.args(["--name", "box", "--secret", "T@git.test"])
        .timeout(900)
        .sh("git commit -qam big; git push -q origin HEAD:large
             git clone -q -b large git@git.test:me/app.git /tmp/copy; cmp big.bin /tmp/copy/big.bin")
        .output()
        .success();

    let oid = scratch.host("sha256sum big.bin | cut -c1-64");
    let pointer = scratch.host("git -C ../forge/me/app.git cat-file blob large:big.bin");
    assert!(pointer.ends_with(&format!("oid sha256:{oid}size 300000\n")));
    let content = std::fs::read(scratch.workspace.join("big.bin")).unwrap();
    assert!(objects.lock().unwrap()[oid.trim()] == content);
    let held = held(&scratch, "box");
    assert!(held.iter().all(|it| it.contains(".git/hooks/")), "{held:?}");
}

/// Git by itself would store the file unfiltered, whoever defines the filter.
#[test]
fn missing_filter_fails_the_commit() {
    let scratch = with_identity();
    scratch.host(
        r#"printf '#!/bin/sh\ntr a-z A-Z\n' > ~/upper; chmod +x ~/upper
           git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib
           git config --global filter.user.clean ~/upper; git config filter.own.clean ~/upper
           git -C lib config filter.sub.clean ~/upper; echo 'c filter=sub' > lib/.gitattributes
           printf 'b filter=user\nc filter=own\n' > .gitattributes; echo x | tee b c lib/c"#,
    );
    let script = "git add b || echo user; git add c || echo own; git -C lib add c || echo sub";
    assert_eq!(scratch.guest(script), "user\nown\nsub\n");
}
