//! A host without any package manager, and images with made-up copies of them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use belljar_images::{BASE, NoProgress, Store};
use tempfile::TempDir;

use super::*;

const PIP_SOURCE: &str =
    "PyPI = PackageIndex(\"https://pip.test/\", file_storage_domain=\"wheels.test\")
TestPyPI = PackageIndex(\"https://wrong.test/\", file_storage_domain=\"wrong.test\")";

/// The files of an image with every package manager. A text that starts with `->` is a link.
const TOOLS: [(&str, &str); 13] = [
    ("usr/bin/pip3", ""),
    (
        "usr/lib/python3/dist-packages/pip/_internal/models/index.py",
        PIP_SOURCE,
    ),
    ("usr/bin/npm", "->../share/npm/bin/npm-cli.js"),
    ("usr/share/npm/bin/npm-cli.js", ""),
    (
        "usr/share/npm/node_modules/npm-registry-fetch/lib/default-opts.js",
        "  registry: 'https://npm.test/',",
    ),
    ("usr/bin/corepack", "->/usr/share/corepack/dist/corepack.js"),
    ("usr/share/corepack/dist/corepack.js", ""),
    (
        "usr/share/corepack/dist/lib/corepack.cjs",
        "url: \"https://yarn.test/yarn/-/yarn-{}.tgz\",",
    ),
    (
        "usr/bin/cargo",
        "\0sparse+\0sparse+https://cargo.test/crates-io",
    ),
    ("usr/bin/go", "->../lib/go/bin/go"),
    ("usr/lib/go/bin/go", ""),
    (
        "usr/lib/go/go.env",
        "# GOPROXY=https://wrong.test\nGOPROXY=https://go.test,direct\nGOSUMDB=sum.test\n",
    ),
    ("usr/bin/mvn", ""),
];

const DISTRIBUTION: [(&str, &str); 5] = [
    (
        "etc/apt/sources.list",
        "# deb http://wrong.test/ a b\ndeb [trusted=yes] http://apt.test/debian a b\ndeb http://localhost:81/ a b",
    ),
    (
        "etc/apt/sources.list.d/a.sources",
        "Types: deb\n# http://wrong.test/\nURIs: http://deb822.test/a\r\n\r\nEnabled: no\nURIs: http://wrong.test/",
    ),
    (
        "etc/apt/sources.list.d/a.list.save",
        "deb http://wrong.test/ a b",
    ),
    (
        "etc/apk/repositories",
        "@edge https://apk.test:8443/main\n#https://wrong.test/",
    ),
    (
        "etc/yum.repos.d/a.repo",
        "[a]\nmetalink=https://dnf.test/metalink?repo=f-$releasever\n[b]\nbaseurl=https://rpm.test/el/x$basearch/os\n\
         [c]\nenabled=0\nbaseurl=https://wrong.test/",
    ),
];

struct Fixture {
    dirs: Dirs,
    workspace: PathBuf,
    host: HostTools,
    policy: Policy,
    root: TempDir,
}

/// The result of the preset.
struct Found {
    mirrors: Mirrors,
    notices: Vec<Notice>,
}

impl Found {
    /// Returns the allowed hosts, sorted and without ports.
    fn hosts(&self) -> String {
        let rules = self.mirrors.rules().iter();
        let mut hosts: Vec<_> = rules.map(|it| it.host.exact().unwrap().as_str()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        hosts.join(" ")
    }

    fn notice(&self, kind: NoticeKind) -> String {
        let of_kind = self.notices.iter().filter(|it| it.kind == kind);
        of_kind.map(ToString::to_string).collect()
    }
}

impl Fixture {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let dirs = Dirs::under(&root.path().canonicalize().unwrap());
        let workspace = dirs.home.with_file_name("project");
        fs::create_dir(&workspace).unwrap();
        let mut host = HostTools::new(&dirs, &workspace).unwrap();
        host.variables.clear();
        Self {
            dirs,
            workspace,
            host,
            policy: Policy::default(),
            root,
        }
    }

    fn write_home(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.dirs.home.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Stores an image with `files`, and with Maven's super POM if it has `mvn`.
    fn store_image(&self, name: &str, files: &[(&str, &str)]) -> Image {
        let tree = TempDir::new_in(&self.root).unwrap();
        for (name, text) in files {
            let path = tree.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("->") {
                Some(target) => symlink(target, path).unwrap(),
                None => fs::write(path, text).unwrap(),
            }
        }
        if tree.path().join("usr/bin/mvn").exists() {
            let jar = tree.path().join("usr/lib/maven-model-builder-3.jar");
            fs::write(jar, super_pom_jar()).unwrap();
        }
        let tar = tree.path().with_extension("tar");
        let mut command = Command::new("tar");
        command.arg("-cf").arg(&tar).arg("-C").arg(tree.path());
        assert!(command.arg(".").status().unwrap().success());
        let store = Store::open(&self.dirs.cache).unwrap();
        store.import(&tar, Some(name), &NoProgress).unwrap().1
    }

    fn find(&self) -> Found {
        let images = Images::find(&self.dirs, &self.workspace, &self.policy, &self.host).unwrap();
        let mut notices = Vec::new();
        let mirrors = collect(&self.host, &images, &mut notices);
        Found { mirrors, notices }
    }
}

fn super_pom_jar() -> Vec<u8> {
    let mut jar = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut jar);
    let file = archive.new_file("org/apache/maven/model/pom-4.0.0.xml");
    let (mut entry, config) = file.start().unwrap();
    let mut writer = config.wrap(&mut entry);
    let pom = "<url>https://wrong.test</url><id>central</id>\n<url>https://maven.test/m2</url>";
    writer.write_all(pom.as_bytes()).unwrap();
    let (_, descriptor) = writer.finish().unwrap();
    entry.finish(descriptor).unwrap();
    archive.finish().unwrap();
    jar
}

#[test]
fn own_image_gives_the_indexes() {
    let mut fixture = Fixture::new();
    assert!(fixture.find().mirrors.awaits_image, "base is not stored");
    let sources = ("etc/apt/sources.list", "deb http://apt.test/debian a b");
    let base = fixture.store_image(BASE, &[TOOLS[0], TOOLS[1], sources]);
    let found = fixture.find();
    assert!(!found.mirrors.awaits_image);
    assert_eq!(found.hosts(), "apt.test pip.test wheels.test");
    let notice = found.notice(NoticeKind::Index);
    assert!(
        notice.ends_with("apt.test (apt), pip.test (pip), wheels.test (pip)"),
        "{notice}"
    );
    assert_eq!(found.notices.len(), 1, "a missing tool is no warning");

    fixture.policy.tools = vec!["node@20".into()];
    assert!(
        fixture.find().mirrors.awaits_image,
        "the layer is not built"
    );
    let image = fixture.store_image("layered", &TOOLS);
    let Fixture {
        dirs,
        workspace,
        policy,
        ..
    } = &fixture;
    remember_tool_image(dirs, workspace, policy, &base, &image).unwrap();
    let found = fixture.find();
    assert!(!found.mirrors.awaits_image);
    assert_eq!(
        found.hosts(),
        "cargo.test go.test maven.test npm.test pip.test sum.test wheels.test yarn.test"
    );
    assert_eq!(found.mirrors.env["GOPROXY"], "https://go.test,direct");
    assert_eq!(
        found.mirrors.env["COREPACK_NPM_REGISTRY"],
        "https://npm.test"
    );
    assert!(found.mirrors.default_files.is_empty(), "nothing is custom");
}

/// pnpm is installed by the npm of an earlier layer, and only belljar's own image may name its registry.
#[test]
fn step_reads_earlier_tools() {
    let fixture = Fixture::new();
    fixture.store_image(BASE, &[TOOLS[0]]);
    fixture.store_image("theirs", &DISTRIBUTION);
    let layered = fixture.store_image("layered", &TOOLS);
    let allows = |reference: Option<&str>, with_tools| {
        let Fixture {
            dirs, workspace, ..
        } = &fixture;
        let reference = reference.map(String::from);
        let images = Images::for_step(dirs, workspace, reference, with_tools, &fixture.host);
        let (policy, _) = preset_alone(&fixture.host, &images.unwrap()).unwrap();
        format!("{:?}", policy.network.allow).contains("npm.test")
    };
    assert!(!allows(None, None));
    assert!(allows(None, Some(&layered)));
    assert!(!allows(Some("theirs"), Some(&layered)));
}

/// The user's files name mirrors, so no built-in index is allowed. No password is passed on.
#[test]
fn settings_count_without_the_tool() {
    let mut fixture = Fixture::new();
    fixture.store_image(BASE, &TOOLS);
    for (name, text) in [
        (".npmrc", "\u{feff}; x\r\nregistry = \"https://m.test/npm/\"\r\n@a:registry=http://a.test\r\n//m.test/:_authToken=canary"),
        (".yarnrc", "# x\n\"@b:registry\" \"https://me:canary@b.test/\"\n"),
        (".yarnrc.yml", "npmAuthToken: canary\nnpmScopes:\n  c:\n    npmRegistryServer: 'https://c.test' # x\nx:\n  npmRegistryServer: https://wrong.test\n"),
        (".config/pnpm/auth.ini", "@d:registry=https://d.test/\n_auth=canary"),
        (".config/pip/pip.conf", "[global]\nindex_url: https://m.test/simple\nextra-index-url =\n  https://e.test/s\n  https://:canary@f.test/s"),
        (".config/uv/uv.toml", "publish-url = 'https://wrong.test'\n[[index]]\nname = 'm'\nurl = 'https://me:canary@m.test/uv'\ndefault = true\n[[index]]\nurl = '/dir'"),
        (".config/go/env", "GOPROXY=https://wrong.test\nGOSUMDB=db+key https://me:canary@m.test/sum\nGOPRIVATE=ours.test/*\nGOAUTH=canary"),
        (".cargo/config.toml", "source.crates-io.replace-with = 'm'\nsource.m.registry = 'sparse+https://m.test/cargo/'"),
        (
            ".m2/settings.xml",
            "<settings xmlns='urn:x'><servers><server><password>canary</password></server></servers>
             <mirrors><!-- <mirror><url>https://wrong.test</url></mirror> -->
             <mirror><id>m</id><mirrorOf>external:*,!x</mirrorOf><url> ${env.MIRROR}/maven </url></mirror>
             <mirror><id>t</id><mirrorOf>t</mirrorOf><url>https://wrong.test/${env.TOKEN}/</url></mirror></mirrors>
             <profiles><profile><id>p</id><properties><key>canary</key></properties><repositories><repository>
             <id>x</id><url>http://localhost:81/x</url><snapshots><enabled>true</enabled></snapshots>
             </repository></repositories></profile></profiles>
             <activeProfiles><activeProfile>p</activeProfile></activeProfiles></settings>",
        ),
    ] {
        fixture.write_home(name, text);
    }
    for (name, value) in [
        ("GOPROXY", "g.test/go|https://me:canary@m.test/go,direct"),
        ("UV_INDEX", "n=https://u.test/s?a=b"),
        ("MIRROR", "https://me:canary@m.test"),
        ("TOKEN", "canary"),
    ] {
        fixture.host.variables.insert(name.into(), value.into());
    }

    let found = fixture.find();
    let loopback = "host-127-0-0-1-81.belljar.internal";
    assert_eq!(
        found.hosts(),
        format!("a.test b.test c.test d.test e.test f.test g.test {loopback} m.test u.test")
    );
    let everything = format!("{:?} {:?}", found.mirrors, found.notices);
    assert!(!everything.contains("canary"), "{everything}");
    let Mirrors {
        env,
        files,
        default_files,
        ..
    } = &found.mirrors;
    assert_eq!(env["GOPROXY"], "https://g.test/go|https://m.test/go,direct");
    assert_eq!(env["GOSUMDB"], "db+key https://m.test/sum");
    assert_eq!(env["GOPRIVATE"], "ours.test/*");
    assert_eq!(env["UV_INDEX"], "n=https://u.test/s");
    assert_eq!(
        default_files["~/.npmrc"],
        "@a:registry=http://a.test/\nregistry=https://m.test/npm/\n"
    );
    assert_eq!(
        toml::from_str::<toml::Table>(&files["/etc/uv/uv.toml"]).unwrap(),
        toml::toml! { index = [{ name = "m", url = "https://m.test/uv", default = true }] }
    );
    let yarn: serde_json::Value = serde_json::from_str(&files["/.yarnrc.yml"]).unwrap();
    assert_eq!(yarn["npmRegistryServer"], "https://m.test/npm");
    assert_eq!(
        yarn["npmScopes"]["c"]["npmRegistryServer"],
        "https://c.test"
    );
    let maven = default_files["~/.m2/settings.xml"].replace('\n', "");
    for part in [
        "<mirrorOf>external:*,!x</mirrorOf><url>https://m.test/maven</url>",
        &format!("<mirrorOf>x</mirrorOf><url>http://{loopback}:81/x</url>"),
        "<snapshots><enabled>true</enabled></snapshots>",
        "<activeProfile>p</activeProfile>",
    ] {
        assert!(maven.contains(part), "{part} in {maven}");
    }
    assert!(
        found
            .notice(NoticeKind::Warning)
            .contains("Maven's `t` has a property")
    );
}

/// Maven's own repository stays in use unless a mirror stands for it.
#[test]
fn maven_central_or_its_mirror() {
    let fixture = Fixture::new();
    fixture.store_image(BASE, &[("usr/bin/mvn", ""), ("usr/lib/x", "")]);
    for (mirror_of, expected) in [
        ("central", "m.test"),
        ("a, *", "m.test"),
        ("*,!central", "m.test maven.test"),
        ("external:http:*", "m.test maven.test"),
    ] {
        let xml = format!(
            "\u{feff}<?xml version='1.0' encoding='UTF-16'?><settings><mirrors><mirror><id>m</id>\
             <mirrorOf>{mirror_of}</mirrorOf><url>https://m.test</url></mirror></mirrors></settings>"
        );
        let utf16: Vec<u8> = xml.encode_utf16().flat_map(u16::to_le_bytes).collect();
        fixture.write_home(".m2/settings.xml", utf16);
        assert_eq!(fixture.find().hosts(), expected, "{mirror_of}");
    }
    fixture.write_home(
        ".m2/settings.xml",
        "<settings>\n<password>canary&</settings>",
    );
    let found = fixture.find();
    let warning = found.notice(NoticeKind::Warning);
    assert!(
        warning.contains("line 2 of") && !warning.contains("canary"),
        "{warning}"
    );
    assert_eq!(found.hosts(), "");
}

#[test]
fn settings_in_the_workspace_are_refused() {
    let fixture = Fixture::new();
    fixture.write_home(".config/go/other", "");
    let planted = fixture.workspace.join("env");
    fs::write(&planted, "GOPROXY=https://planted.test").unwrap();
    symlink(planted, fixture.dirs.home.join(".config/go/env")).unwrap();
    let found = fixture.find();
    assert_eq!(found.hosts(), "");
    assert!(
        found
            .notice(NoticeKind::Warning)
            .contains("is in the workspace")
    );
}

#[test]
fn other_image_needs_trust() {
    let mut fixture = Fixture::new();
    fixture.policy.image = Some("theirs".into());
    assert!(fixture.find().mirrors.awaits_image);
    let files = [&DISTRIBUTION[..], &TOOLS[9..12]].concat();
    let image = fixture.store_image("theirs", &files);
    let found = fixture.find();
    assert_eq!(found.hosts(), "");
    assert_eq!(
        found.notice(NoticeKind::UntrustedImage),
        "not allowed until `belljar trust --image theirs`: its package sources apk.test:8443 (apk), \
         apt.test (apt), deb822.test (apt), dnf.test (dnf), go.test (Go), localhost:81 (apt), \
         rpm.test (dnf), sum.test (Go)"
    );

    let dirs = &fixture.dirs;
    let sources = ImageSources::new(dirs, "theirs:latest", &image).unwrap();
    sources.trust(dirs).unwrap();
    let found = fixture.find();
    let trusted = "apk.test apt.test deb822.test dnf.test go.test rpm.test sum.test";
    assert_eq!(found.hosts(), trusted, "never the host's loopback");
    assert!(found.mirrors.rules().iter().all(|rule| !rule.private));
    assert!(found.notices.is_empty() && found.mirrors.loopback.is_empty());

    let added = ("etc/apt/sources.list.d/b.list", "deb http://new.test/ a b");
    fixture.store_image("theirs", &[&files[..], &[added]].concat());
    let found = fixture.find();
    assert_eq!(found.hosts(), trusted);
    assert!(
        found
            .notice(NoticeKind::UntrustedImage)
            .ends_with("sources new.test (apt)")
    );

    ImageSources::distrust(dirs, "theirs").unwrap();
    assert_eq!(fixture.find().hosts(), "");
}
