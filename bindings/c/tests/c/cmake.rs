//! The CMake package.

use std::path::Path;

use chipfork_test_support::needs;

use crate::prefix::{Prefix, ROOT};

#[test]
fn a_cmake_project_builds_and_runs_against_an_installation_that_was_moved() {
    if !needs::programs(&["cmake", "make"]) {
        return;
    }
    let Some(prefix) = Prefix::install() else { return };
    // This also takes the library off LD_LIBRARY_PATH, so the program must find it by itself.
    prefix.run("sh", &["-c", "mkdir 'new place' && mv lib include 'new place'"]);
    let project = Path::new(ROOT).join("tests/c/project");
    let search = format!("-DCMAKE_PREFIX_PATH={}/new place", prefix.path().display());
    let version = concat!("-DVERSION=", env!("CARGO_PKG_VERSION"));
    let project = project.to_str().unwrap();
    prefix.run("cmake", &["-G", "Unix Makefiles", "-S", project, "-B", "build", &search, version]);
    prefix.run("cmake", &["--build", "build"]);
    assert_eq!(prefix.run("build/scale", &[""; 0]), "2 4 6\n");
}
