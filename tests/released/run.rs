//! Runs each release's Rust and C programs against today's library. `.ci/python` runs the Python one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const HERE: &str = env!("CARGO_MANIFEST_DIR");

/// Each release's folder, its Rust program, and the SHA-256 of its `SHA256SUMS`.
const RELEASES: &[(&str, &str, &str)] = &[
    (
        "0.1.0",
        env!("CARGO_BIN_EXE_released-0-1-0"),
        "6fce6bc8648cf0b8d4c0d548c0d1abbfe1bb304ef7a3b64decec4974943774a7",
    ),
    (
        "0.1.1",
        env!("CARGO_BIN_EXE_released-0-1-1"),
        "624034d4abfef74e6a5f7475d04b04c69fb347251b4a51aca471fa39162c876a",
    ),
];

/// A command that runs in `folder`, under a deadline.
fn command(folder: &Path, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("timeout");
    command.current_dir(folder).args(["--kill-after=10", "300"]).arg(program.as_ref());
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Not in /tmp, which may forbid running programs.
fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn no_frozen_file_has_changed() {
    let is_release = |path: &PathBuf| path.join("SHA256SUMS").exists();
    assert_eq!(entries(Path::new(HERE)).filter(is_release).count(), RELEASES.len());
    for (release, _, digest) in RELEASES {
        let folder = Path::new(HERE).join(release);
        let sum = succeeds(command(&folder, "sha256sum").arg("SHA256SUMS"));
        assert!(sum.starts_with(digest), "the checksums of {release} were rewritten");
        succeeds(command(&folder, "sha256sum").args(["--check", "--strict", "SHA256SUMS"]));
    }
}

#[test]
fn the_rust_programs_still_work() {
    for (_, program, _) in RELEASES {
        assert!(succeeds(&mut command(scratch().path(), program)).ends_with("passed\n"));
    }
}

#[test]
fn the_c_programs_still_work_with_their_own_headers() {
    for (release, ..) in RELEASES {
        let scratch = scratch();
        let (prefix, source) = (scratch.path(), Path::new(HERE).join(release).join("c"));
        let library = std::env::current_exe().unwrap().with_file_name("libchipfork_c.so");
        let install = Path::new(HERE).join("../../bindings/c/install");
        succeeds(command(prefix, install).arg("--library").arg(library).arg(prefix));

        // The sources include the header beside them. The library's name is part of the ABI.
        let compile = |file: &str, flags: &[&str]| {
            let mut cc = command(prefix, "cc");
            cc.args(["-std=gnu99", "-w"]).arg(source.join(file)).args(flags);
            succeeds(cc.args(["-Llib", "-l:libchipfork.so.0"]));
        };
        compile("plugin.c", &["-shared", "-fPIC", "-o", "plugin.so"]);
        compile("main.c", &["-o", "program"]);
        let mut program = command(prefix, "./program");
        assert!(succeeds(program.env("LD_LIBRARY_PATH", prefix.join("lib"))).ends_with("passed\n"));
    }
}
