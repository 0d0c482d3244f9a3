//! `report.html` in a real browser.

use belljar_tests::mocks::Mock;
use belljar_tests::{Scratch, TestCommand};

use crate::jobs::{command, job, out, repository};

#[test]
fn report_escapes_guest_markup() {
    let scratch = Scratch::new();
    repository(&scratch);
    let script = r#"
        markup='"><img src=x onerror=alert(1)><script>document.title=1'
        echo "</pre></span>$markup</script>" | tee "$markup" kept.txt
        git add .; git commit -qm "$markup"
        curl -s --path-as-is 'https://files.test/"quoted"' >/dev/null"#;
    let text = format!(
        "repository = 'project'\ncollect = ['*img*']\n{}network.allow = [{{ host = 'files.test', paths = ['/a'] }}]",
        command(script)
    );
    let mock = Mock::text("");
    mock.route(&["files.test"], job(&scratch, &text))
        .output()
        .success();

    let mut chromium = scratch.command("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--dump-dom",
    ]);
    if rustix::process::geteuid().is_root() {
        chromium.arg("--no-sandbox");
    }
    let page = format!("file://{}", out(&scratch, "report.html").display());
    let dom = TestCommand::from(chromium).arg(page).output().success();
    assert!(dom.contains("<title>nightly succeeded</title>"), "{dom}");
    assert!(!dom.contains("<script") && !dom.contains("<img"), "{dom}");
    // The command, the commit, the changed name, two patches, the collected name and the log.
    assert_eq!(
        dom.matches("&lt;script&gt;document.title=1").count(),
        7,
        "{dom}"
    );
}
