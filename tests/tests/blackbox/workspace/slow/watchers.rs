//! Real file watchers report in a guest what they report on the host.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use belljar_tests::{Running, Scratch, TestCommand, eventually, scaled_timeout, tools};

const FILES: &str =
    "mkdir w w/tree w/dir; cd w; touch edited saved removed moved tree/leaf dir/inner";
/// The host's changes, one at a time.
const STEPS: [&str; 10] = [
    "echo x >created",
    "echo x >>edited",
    "echo x >../draft; mv ../draft saved",
    "rm removed",
    "mv moved renamed",
    "mkdir new",
    "echo x >new/file",
    "rm -r tree",
    "mv dir other",
    "echo x >>other/inner",
];

const WATCHDOG: &str = r#"python3 -uc '
import sys
from watchdog.observers import Observer
class Handler:
    def dispatch(self, event):
        if event.event_type not in ("opened", "closed_no_write"):
            print(type(event).__name__, event.src_path, event.dest_path)
observer = Observer()
observer.schedule(Handler(), "w", recursive=True)
observer.start()
sys.stdin.read()'"#;

const WATCHFILES: &str = r#"python3 -uc '
import os, sys, threading, watchfiles
def report():
    for changes in watchfiles.watch("w"):
        for change, path in changes: print(change.name, os.path.relpath(path))
threading.Thread(target=report, daemon=True).start()
sys.stdin.read()
os._exit(0)'"#;

const CHOKIDAR: &str = r#"node -e '
const watcher = require("chokidar").watch("w")
const report = (kind, name) => console.log(kind, path.relative(".", name))
watcher.on("ready", () => watcher.on("all", report))
process.stdin.resume().on("end", () => process.exit())'"#;

/// Returns the directory with the watchers' packages for Python and for Node.js.
fn packages() -> PathBuf {
    let script = format!(
        "python3 -m pip install -q --disable-pip-version-check --target python --python-version 3.11 --only-binary :all: \
           watchdog==6.0.0 watchfiles==1.1.1
         PATH={}/bin:$PATH npm install --prefix . --no-audit --no-fund --no-update-notifier chokidar@4.0.3 vite@6.4.1",
        tools::node().display()
    );
    tools::cached("watchers-1", |dir| tools::install(dir, &script))
}

/// Starts `script` with the packages, in a guest or else on the host with only a loopback.
fn start(scratch: &Scratch, script: &str, in_guest: bool) -> Running {
    let [node, packages] = [tools::node(), packages()].map(|dir| dir.display().to_string());
    let script = format!(
        "export PATH=/usr/bin:/bin PYTHONPATH={packages}/python NODE_PATH={packages}/node_modules
         PATH={node}/bin:$PATH; export OPENSSL_CONF=/dev/null PYTHONDONTWRITEBYTECODE=1; exec {script}"
    );
    let command = if in_guest {
        let volumes = [node, packages].map(|dir| format!("-v{dir}:{dir}:ro"));
        scratch.run().args(volumes)
    } else {
        TestCommand::from(scratch.command("unshare")).args(["--map-root-user", "--net"])
    };
    command.sh(&script).timeout(900).start()
}

/// Makes the [`STEPS`] under the watcher `script`. Returns its lines, once it has printed all of
/// `expected`.
fn events(script: &str, in_guest: bool, expected: &BTreeSet<String>) -> BTreeSet<String> {
    let scratch = Scratch::new();
    scratch.host(FILES);
    let mut running = start(&scratch, script, in_guest);
    // A watcher misses the marks until it is ready.
    let wait_for_mark = |running: &Running, step: usize| {
        let mut attempts = 0..;
        eventually("the watcher reports a mark", scaled_timeout(600), || {
            scratch.write(format!("w/mark{step}-{}", attempts.next().unwrap()), "");
            std::thread::sleep(Duration::from_millis(500));
            running.stdout().contains(&format!("mark{step}-"))
        });
    };
    wait_for_mark(&running, STEPS.len());
    for (number, step) in STEPS.iter().enumerate() {
        scratch.host(&format!("cd w; {step}"));
        wait_for_mark(&running, number);
    }
    let lines = |text: String| -> BTreeSet<String> {
        let lines = text.lines().filter(|line| !line.contains("mark"));
        lines.map(String::from).collect()
    };
    for line in expected {
        running.expect(&format!("{line}\n"));
    }
    lines(running.finish().success())
}

fn assert_same_as_host(script: &str) {
    let on_host = events(script, false, &BTreeSet::new());
    println!("{on_host:#?}");
    assert!(on_host.len() >= STEPS.len());
    assert_eq!(events(script, true, &on_host), on_host);
}

#[test]
fn watchdog() {
    assert_same_as_host(WATCHDOG);
}

#[test]
fn watchfiles() {
    assert_same_as_host(WATCHFILES);
}

#[test]
fn chokidar() {
    assert_same_as_host(CHOKIDAR);
}

/// Vite tells a connected page to reload, and serves the new text, however the host saves it.
#[test]
fn vite_reloads() {
    let page = r#"node -e '
import(process.env.NODE_PATH + "/vite/dist/node/index.js").then(async vite => {
  const server = await vite.createServer({ server: { host: "127.0.0.1" }, logLevel: "warn" })
  await server.listen()
  const url = server.resolvedUrls.local[0]
  const load = async () => console.log((await (await fetch(url + "src/main.js")).text()).split("\n")[0])
  const socket = new WebSocket(url.replace("http", "ws") + "?token=" + server.config.webSocketToken, "vite-hmr")
  socket.onmessage = message => (console.log(JSON.parse(message.data).type), load())
})
process.stdin.resume().on("end", () => process.exit())'"#;
    let scratch = Scratch::new();
    scratch.write("src/main.js", "first()\n");
    let mut running = start(&scratch, page, true);
    running.expect("connected\nfirst()");
    for (save, text) in [
        ("cat >src/main.js", "second()"),
        ("cat >src/draft; mv src/draft src/main.js", "third()"),
        (
            "mv src/main.js src/old; cat >src/main.js; rm src/old",
            "fourth()",
        ),
    ] {
        // Vite's watcher ignores a second change to a file within a moment.
        std::thread::sleep(scaled_timeout(2));
        scratch.host(&format!("echo '{text}' | {{ {save}; }}"));
        running.expect(text);
    }
    assert!(running.finish().success().matches("full-reload").count() >= 3);
}
