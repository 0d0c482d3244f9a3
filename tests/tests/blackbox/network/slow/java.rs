//! Java runtimes that the guest did not have at its start.

use belljar_tests::mocks::Mock;
use belljar_tests::{Scratch, tools};

const CLIENT: &str = r#"
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        java.net.URI.create(arguments[0]).toURL().openStream().transferTo(System.out);
    }
}"#;

/// A read-only runtime of the host and a copy on the guest's disk both reach an HTTPS server, and
/// print nothing else. The host's runtime is as it was, in the guest too, once Java has ended.
#[test]
fn mounted_and_installed_runtimes() {
    let scratch = Scratch::new();
    let mock = Mock::text("served\n");
    let jdk = tools::conda("openjdk", "21").with_file_name("lib/jvm");
    scratch.write("Fetch.java", CLIENT);
    scratch.host(&format!(
        "{0}/bin/javac Fetch.java
         {0}/bin/jlink --add-modules java.base,jdk.crypto.ec --output ../runtime
         cp -L {0}/../libz.so.1 ../runtime/lib
         cp ../runtime/lib/security/cacerts cacerts",
        jdk.display()
    ));
    let volume = format!("{}:/mnt/runtime:ro", scratch.outside("runtime").display());
    let ran = mock
        .route(&["api.test"], scratch.run())
        .args(["--allow=api.test", "-v", &volume])
        .timeout(900)
        .sh(r#"fetch() { $1/bin/java -XX:TieredStopAtLevel=1 -XX:-UsePerfData $2 Fetch https://api.test/ 2>&1; }
               fetch /mnt/runtime
               until cmp -s cacerts /mnt/runtime/lib/security/cacerts; do sleep 0.1; done
               cp -r /mnt/runtime ~/jdk
               fetch ~/jdk
               fetch ~/jdk -Djavax.net.ssl.trustStore=cacerts | grep -om1 PKIX"#)
        .output();
    assert_eq!(ran.success(), "served\nserved\nPKIX\n");
    assert_eq!(mock.seen().len(), 2);
    ran.assert_stderr(&["add /usr/local/share/ca-certificates/belljar.crt"]);
    assert!(!scratch.outside("runtime/lib/security/jssecacerts").exists());
}
