//! A job on a directory gets placeholders for its secrets, and so does the result.

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

use super::{assert_nothing_is_left, command, job, out, result};
use crate::workspace::masked::{
    API_KEY, MARK, READ_ALL, assert_masked, assert_no_secret_in, project,
};

/// Checks that no file of the result has a secret, not even inside the bundle.
#[track_caller]
pub fn assert_result_is_masked(scratch: &Scratch) {
    assert_no_secret_in(&out(scratch, ""));
    let history = scratch.host(
        "git clone -q . ../fetched; cd ../fetched
         git fetch -q ../out/changes.bundle result:result; git log -p result",
    );
    assert!(
        history.contains("_authToken=") && !history.contains(MARK),
        "{history}"
    );
}

#[test]
fn job_and_result_have_placeholders() {
    let scratch = project();
    let real = scratch.read(".env");
    scratch.write(".env.local", format!("TOKEN='{MARK}"));
    scratch.write("api/values", format!("TOKEN={MARK}7\n"));
    scratch.host("ln -s values api/.env; chmod 400 deploy/id_ed25519");
    let mock = Mock::text("ok");
    let script = format!(
        r#"{READ_ALL}; sudo cat .env api/values; test ! -e .env.local
           . ./.env; curl -fs -H "Authorization: Bearer $API_KEY" https://api.test/
           echo NEW_FLAG=1 >>.env; echo fund=false >>.npmrc; git add -f .env; git commit -qm keys"#
    );
    let text = format!(
        "directory = 'project'\ncollect = ['.env', 'deploy/']\n{}secrets.API_KEY.hosts = ['api.test']",
        command(&script)
    );
    let ran = mock.route(&["api.test"], job(&scratch, &text)).output();
    ran.success();
    ran.assert_stderr(&["masked the secrets in .env"]);
    assert_eq!(
        mock.request("/").header("authorization"),
        format!("Bearer {API_KEY}")
    );

    assert_masked(&scratch.read(out(&scratch, "stdout.log")));
    assert_result_is_masked(&scratch);
    let patch = scratch.read(out(&scratch, "changes.patch"));
    assert!(
        patch.contains("+NEW_FLAG=1") && patch.contains("+fund=false"),
        "{patch}"
    );
    let notes = result(&scratch)["notes"].to_string();
    assert!(
        notes.contains(".npmrc") && notes.contains(".env.local (left out"),
        "{notes}"
    );
    assert_eq!(scratch.read(".env"), real);
    assert_nothing_is_left(&scratch);
}
