//! The committed header.

use std::path::Path;

use crate::prefix::{Prefix, ROOT, WITH_CHIPFORK};

#[test]
fn the_header_is_what_cbindgen_generates() {
    let root = Path::new(ROOT);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let header = root.join("include/chipfork.h");
    if std::env::var_os("CHIPFORK_WRITE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(
        std::fs::read(&header).unwrap() == generated,
        "chipfork.h is out of date; run this test with CHIPFORK_WRITE_HEADER=1"
    );
}

/// Padding is refused too: a field added there would read an older caller's garbage.
#[test]
fn the_header_compiles_as_c99_and_cpp_without_a_warning() {
    let Some(prefix) = Prefix::install() else { return };
    let strict = "-Wall -Wextra -Werror -Wpadded -pedantic -fsyntax-only include/chipfork.h";
    for (compiler, language) in [
        ("cc", "-x c -std=c99"),
        ("c++", "-x c++ -std=c++11 -fno-exceptions"),
        ("c++", "-x c++ -std=c++17"),
    ] {
        prefix.run(compiler, &language.split(' ').chain(strict.split(' ')).collect::<Vec<_>>());
    }
}

#[test]
fn a_program_needs_only_the_soname_and_gets_the_version_that_pkg_config_states() {
    let Some(prefix) = Prefix::install() else { return };
    let source = prefix.path().join("version.c");
    let text =
        "#include <chipfork.h>\n#include <stdio.h>\nint main(void) { puts(chipfork_version()); }";
    std::fs::write(&source, text).unwrap();
    let program = prefix.build(source.to_str().unwrap(), "version", WITH_CHIPFORK);
    std::fs::remove_file(prefix.path().join("lib/libchipfork.so")).unwrap();
    assert_eq!(
        prefix.run(program, &[""; 0]),
        prefix.run("pkg-config", &["--modversion", "chipfork"])
    );
}
