"""Makes one tiny package each for apt, npm, pip, cargo, Go and Maven, and their indexes.

The indexes go in ./index and the packages in ./files, which every index says is on files.test.
"""

import hashlib
import io
import json
import pathlib
import subprocess
import tarfile
import zipfile

FILES = "http://files.test"
# Some package managers refuse a version that is new, or has no date.
TIMES = {name: "2020-01-01T00:00:00.000Z" for name in ["created", "modified", "1.0.0"]}


def write(path, data):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def tarball(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def apt():
    control = "Package: jam\nVersion: 1.0\nArchitecture: all\nMaintainer: nobody\nDescription: jam\n"
    write("deb/DEBIAN/control", control)
    write("deb/usr/share/jam", "jam from apt\n")
    deb = write("files/apt/jam.deb", "")
    subprocess.run(["dpkg-deb", "--root-owner-group", "--build", "deb", deb], check=True)
    place = f"Filename: jam.deb\nSize: {deb.stat().st_size}\nSHA256: {sha256(deb)}\n"
    write("index/apt/Packages", control + place)
    write("index/apt/jam.deb.redirect", f"{FILES}/apt/jam.deb")


def npm():
    manifest = {"name": "jam", "version": "1.0.0"}
    members = {"package/package.json": json.dumps(manifest), "package/index.js": "console.log('jam from npm')"}
    packed = write("files/npm/jam.tgz", tarball(members))
    manifest["dist"] = {"tarball": f"{FILES}/npm/jam.tgz", "shasum": hashlib.sha1(packed.read_bytes()).hexdigest()}
    manifest["by_its_author"] = {"dist": {"tarball": "http://stranger.test/npm/jam.tgz"}}
    write("index/npm/jam", json.dumps({"name": "jam", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}, "time": TIMES}))


def corepack():
    """A stand-in for pnpm, which Corepack downloads from the registry."""
    manifest = {"name": "pnpm", "version": "9.0.0", "bin": {"pnpm": "bin/pnpm.cjs"}}
    members = {"package/package.json": json.dumps(manifest), "package/bin/pnpm.cjs": "console.log('pnpm from the mirror')"}
    write("index/npm/pnpm/-/pnpm-9.0.0.tgz", tarball(members))
    manifest["dist"] = {"tarball": "http://index.test/npm/pnpm/-/pnpm-9.0.0.tgz"}
    write("index/npm/pnpm/9.0.0", json.dumps(manifest))


def pip():
    name = "jam-1.0-py3-none-any.whl"
    with zipfile.ZipFile(write(f"files/pip/{name}", ""), "w") as wheel:
        wheel.writestr("jam.py", "print('jam from pip')")
        wheel.writestr("jam-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: jam\nVersion: 1.0\n")
        wheel.writestr("jam-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("jam-1.0.dist-info/RECORD", "")
    write("index/simple/jam/index.html", f'<!DOCTYPE html><a href="{FILES}/pip/{name}">{name}</a>')


def cargo():
    members = {"jam-1.0.0/Cargo.toml": '[package]\nname = "jam"\nversion = "1.0.0"', "jam-1.0.0/src/lib.rs": "pub fn spread() {}"}
    crate = write("files/cargo/jam/1.0.0/download", tarball(members))
    write("index/cargo/config.json", json.dumps({"dl": f"{FILES}/cargo"}))
    entry = {"name": "jam", "vers": "1.0.0", "deps": [], "features": {}, "cksum": sha256(crate), "yanked": False}
    write("index/cargo/3/j/jam", json.dumps(entry))


def go():
    module = "module jam.test/jam\n"
    versions = "index/go/jam.test/jam/@v"
    write(f"{versions}/list", "v1.0.0\n")
    write(f"{versions}/v1.0.0.info", json.dumps({"Version": "v1.0.0"}))
    write(f"{versions}/v1.0.0.mod", module)
    with zipfile.ZipFile(write(f"{versions}/v1.0.0.zip", ""), "w") as archive:
        archive.writestr("jam.test/jam@v1.0.0/go.mod", module)
        archive.writestr("jam.test/jam@v1.0.0/jam.go", 'package jam\nconst Text = "jam from Go"\n')


def maven():
    names = "<groupId>test.jam</groupId><artifactId>jam</artifactId><version>1.0</version><packaging>pom</packaging>"
    text = f"<project><modelVersion>4.0.0</modelVersion>{names}<properties><text>jam from Maven</text></properties></project>"
    pom = write("index/maven/test/jam/jam/1.0/jam-1.0.pom", text)
    write(f"{pom}.sha1", hashlib.sha1(pom.read_bytes()).hexdigest())


apt()
npm()
corepack()
pip()
cargo()
go()
maven()
