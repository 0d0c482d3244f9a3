//! The addresses of the guest's names, as libraries that refuse private addresses judge them.

use belljar_tests::{Scratch, tools};

use crate::network::names::MANY_ADDRESSES;

const NODE: &str = "const ipaddr = require('ipaddr.js');
console.log(process.argv.slice(1).filter(text => ipaddr.parse(text).range() === 'unicast').length)";

const GO: &str = r#"package main
import ("net/netip"; "os")
func main() {
	count := 0
	for _, text := range os.Args[1:] {
		if address := netip.MustParseAddr(text); address.IsGlobalUnicast() && !address.IsPrivate() {
			count++
		}
	}
	println(count)
}"#;

#[test]
fn node_and_go_accept_addresses() {
    let scratch = Scratch::new();
    let look_up = format!("python3 -Sc \"import socket; print(*{MANY_ADDRESSES})\"");
    // The libraries must refuse the last one.
    let addresses = format!("{} 10.0.0.1", scratch.guest(&look_up).trim());
    let node = tools::node().join("bin");
    let library = tools::cached("ipaddr-2", |dir| {
        let install = format!(
            "PATH={}:$PATH npm install --prefix . ipaddr.js@2",
            node.display()
        );
        tools::install(dir, &install);
    });
    scratch.write("check.go", GO);
    let script = format!(
        "NODE_PATH={}/node_modules {}/node -e \"{NODE}\" {addresses}
         export GOTOOLCHAIN=local GOPROXY=off CGO_ENABLED=0 PATH={}:$PATH
         go telemetry off; go run check.go {addresses} 2>&1",
        library.display(),
        node.display(),
        tools::conda("go-nocgo", "1").display()
    );
    assert_eq!(scratch.host(&script), "300\n300\n");
}
