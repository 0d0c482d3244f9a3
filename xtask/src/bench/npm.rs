//! Compares `npm ci` in the workspace with `npm ci` on the guest's own disk.
//!
//! The packages are generated here and installed from files. The guest runs the host's Node.js and
//! npm.

use anyhow::Result;
use serde_json::json;

use super::bench_dir::BenchDir;
use super::samples::{Comparison, time};
use super::shell::Shell;
use super::{Programs, Scale};

const PACKAGES: usize = 50;
const FILES_PER_PACKAGE: usize = 40;

/// Generates a project, and times `npm ci` of it in the workspace and, as the baseline, on the
/// guest's own disk.
pub fn install(programs: &Programs, scale: Scale) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    for package in 0..scale.of(PACKAGES) {
        let manifest = json!({"name": format!("p{package}"), "version": "1.0.0"});
        dir.write(
            &format!("../{package}/package/package.json"),
            manifest.to_string(),
        )?;
        for file in 0..FILES_PER_PACKAGE {
            let text = format!("exports.f{file} = () => {package};\n").repeat(100);
            dir.write(
                &format!("../{package}/package/lib{}/{file}.js", file % 4),
                text,
            )?;
        }
        dir.run_on_host(&format!("tar -czf p{package}.tgz -C ../{package} package"))?;
    }
    dir.write("package.json", "{}")?;
    dir.write(
        ".npmrc",
        "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n",
    )?;

    let volumes = dir.run_on_host(
        r#"npm install -s --cache ../npm --package-lock-only ./*.tgz
        echo "-v$(node -p process.execPath):/usr/local/bin/node:ro"
        echo "-v$(realpath "$(dirname "$(realpath "$(command -v npm)")")/.."):/opt/npm:ro""#,
    )?;
    let start = |prepare_script: &str| {
        let mut run = dir.belljar_run("");
        run.args(volumes.lines());
        let mut shell = Shell::start(run)?;
        // Copy npm to the guest's disk, so that both sides load it equally fast.
        shell.run(&format!(
            "cp -a /opt/npm /usr/local/bin/node /var/tmp; {prepare_script}"
        ))?;
        anyhow::Ok(shell)
    };
    let mut baseline = start("cp -a . /var/tmp/project; cd /var/tmp/project")?;
    let mut ours = start(":")?;

    let sample = |shell: &mut Shell| {
        shell.run("rm -rf node_modules")?;
        time(|| {
            shell.run("/var/tmp/node /var/tmp/npm/bin/npm-cli.js ci -s; test -e node_modules/p0/lib0/0.js")
        })
    };
    Comparison::interleaved(1, || sample(&mut ours), || sample(&mut baseline))
}
