//! `npm ci` into the workspace's `node_modules`, beside the same on the guest's own disk.
//!
//! The packages are made here and installed from files, by the host's own Node.js and npm.

use anyhow::Result;
use serde_json::json;

use super::place::Place;
use super::samples::{Pair, time};
use super::shell::Shell;
use super::{Kit, Part};

const PACKAGES: usize = 50;
const FILES_EACH: usize = 40;

pub fn install(kit: &Kit, part: Part) -> Result<Pair> {
    let place = Place::new(kit)?;
    for package in 0..part.of(PACKAGES) {
        let manifest = json!({"name": format!("p{package}"), "version": "1.0.0"});
        place.write(
            &format!("../{package}/package/package.json"),
            manifest.to_string(),
        )?;
        for file in 0..FILES_EACH {
            let text = format!("exports.f{file} = () => {package};\n").repeat(100);
            place.write(
                &format!("../{package}/package/lib{}/{file}.js", file % 4),
                text,
            )?;
        }
        place.host(&format!("tar -czf p{package}.tgz -C ../{package} package"))?;
    }
    place.write("package.json", "{}")?;
    place.write(
        ".npmrc",
        "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n",
    )?;
    let volumes = place.host(
        r#"npm install -s --cache ../npm --package-lock-only ./*.tgz
        echo "-v$(node -p process.execPath):/usr/local/bin/node:ro"
        echo "-v$(realpath "$(dirname "$(realpath "$(command -v npm)")")/.."):/opt/npm:ro""#,
    )?;
    let start = |enter: &str| {
        let mut run = place.run("");
        run.args(volumes.lines());
        let mut shell = Shell::start(run)?;
        // npm itself then comes from the disk on both sides.
        shell.run(&format!(
            "cp -a /opt/npm /usr/local/bin/node /var/tmp; {enter}"
        ))?;
        anyhow::Ok(shell)
    };
    let mut peer = start("cp -a . /var/tmp/project; cd /var/tmp/project")?;
    let mut ours = start(":")?;
    let turn = |shell: &mut Shell| {
        shell.run("rm -rf node_modules")?;
        time(|| {
            shell.run("/var/tmp/node /var/tmp/npm/bin/npm-cli.js ci -s; test -e node_modules/p0/lib0/0.js")
        })
    };
    Pair::by_turns(1, || turn(&mut ours), || turn(&mut peer))
}
