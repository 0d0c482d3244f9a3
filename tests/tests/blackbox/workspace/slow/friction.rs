//! Ordinary work in a project of each language ends with nothing held, and a short summary.

use belljar_tests::{Scratch, tools};

use crate::workspace::{held, repository};

/// Runs `script` in a guest with `options`, and checks the end of the run. Returns the summary.
fn work(scratch: &Scratch, options: &[&str], script: &str) -> String {
    let run = scratch
        .run()
        .args(["--name", "box"])
        .args(options)
        .timeout(1800);
    let ran = run.sh(&format!("exec 2>&1; {script}")).output();
    ran.success();
    assert_eq!(held(scratch, "box"), [""; 0]);
    // The notices about emulation and `belljar init` belong to the start.
    let lines = ran
        .stderr
        .lines()
        .filter(|line| !line.contains("no usable KVM") && !line.contains("belljar init"));
    let summary: Vec<_> = lines.collect();
    println!("{}", summary.join("\n"));
    assert!(summary.len() <= 5, "{}", ran.stderr);
    summary.join("\n")
}

#[test]
fn python() {
    let scratch = repository(&[
        (".gitignore", "__pycache__/\nvenv/\ndist/\n"),
        ("shop/__init__.py", ""),
        ("shop/old/__init__.py", ""),
        ("shop/cart/__init__.py", "TOTAL = 1\n"),
    ]);
    scratch.host("python3 -m venv --without-pip venv; python3 -m compileall -q shop");
    let summary = work(
        &scratch,
        &[],
        r#"python3 -m venv --without-pip env; . env/bin/activate
           echo 'VALUE = 2' > "$(echo env/lib/*/site-packages)/library.py"
           git checkout -qb work; git mv shop/cart shop/basket; rm -r shop/old
           mkdir tests dist; touch tests/conftest.py Makefile; echo 3.11 > .python-version
           echo 'import library, shop.basket; assert library.VALUE + shop.basket.TOTAL == 3' > tests/test_a.py
           PYTHONPATH=. python tests/test_a.py; python -m zipapp shop -m shop:main -o dist/shop.pyz
           git add shop tests; git commit -qm work"#,
    );
    assert!(
        summary.contains("not shown by git status: dist/"),
        "{summary}"
    );
    assert!(!summary.contains("__pycache__"), "{summary}");
    assert_eq!(
        scratch.host("ls . shop | xargs"),
        ".: Makefile dist shop tests venv shop: __init__.py __pycache__ basket\n"
    );
}

#[test]
fn node() {
    let scratch = repository(&[
        (".gitignore", "node_modules/\ndist/\n*.tgz\n"),
        ("package.json", r#"{"name": "shop", "version": "1.0.0"}"#),
        ("jam/package.json", r#"{"name": "jam", "version": "1.0.0"}"#),
        ("jam/index.js", "module.exports = 2"),
    ]);
    scratch.host("npm pack -s ./jam");
    let script = r#"export npm_config_offline=true npm_config_audit=false npm_config_update_notifier=false
        npm install ./jam-1.0.0.tgz
        npm pkg set scripts.build='mkdir -p dist && node index.js > dist/out'
        echo 'console.log(require("jam"))' > index.js; echo 22 > .nvmrc; touch eslint.config.js AGENTS.md
        npm run build; git add -A; git commit -qm work"#;
    let node = format!("-v{}:/opt/node:ro", tools::node().display());
    let summary = work(
        &scratch,
        &[&node],
        &format!("{}; {script}", tools::USE_NODE),
    );
    assert!(
        summary.contains("eslint.config.js, package.json"),
        "{summary}"
    );
    assert_eq!(scratch.read("dist/out"), "2\n");
}

/// The guest's program reaches the host, and the host's Cargo still builds its own.
#[test]
fn rust() {
    let scratch = repository(&[
        (".gitignore", "/target\n"),
        ("Cargo.toml", "[package]\nname = 'shop'\nedition = '2024'\n"),
        ("src/main.rs", "fn main() { print!(env!(\"WHERE\")) }"),
    ]);
    let mut rustc = std::process::Command::new("rustc");
    let sysroot = rustc.args(["--print", "sysroot"]).output().unwrap().stdout;
    let sysroot = String::from_utf8(sysroot).unwrap();
    let sysroot = sysroot.trim_end();
    let on_host = format!("PATH={sysroot}/bin:$PATH WHERE=host cargo run -q --offline");
    assert_eq!(scratch.host(&on_host), "host");
    let summary = work(
        &scratch,
        // The image has no linker, so the guest gets the host's.
        &[
            &format!("-v{sysroot}:/opt/rust:ro"),
            "-v/usr:/opt/usr:ro",
            "-v/usr/lib:/opt/lib:ro",
            "-v/usr/lib64:/opt/lib64:ro",
        ],
        "export PATH=$PATH:/opt/rust/bin:/opt/usr/bin LD_LIBRARY_PATH=/opt/lib/x86_64-linux-gnu WHERE=guest
         export RUSTFLAGS='-Clinker=gcc -Clink-arg=--sysroot=/opt'
         cargo clean; cargo run --offline; git add -A; git commit -qm work",
    );
    assert!(
        summary.contains("not shown by git status: target/"),
        "{summary}"
    );
    assert_eq!(scratch.host("target/debug/shop"), "guest");
    assert_eq!(scratch.host(&on_host), "host");
}
