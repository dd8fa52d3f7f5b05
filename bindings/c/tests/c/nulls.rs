//! Null pointers, for every function that the header declares.

use std::collections::BTreeMap;

use crate::prefix::Prefix;

const HEADER: &str = include_str!("../../include/chipfork.h");

/// For a parameter such as `const char *name`: a good argument, and a null one if it has any.
fn arguments(parameter: &str) -> (String, Option<&'static str>) {
    let (kind, name) = parameter.split_at(parameter.rfind([' ', '*']).unwrap() + 1);
    let is_input = kind.starts_with("const ");
    let kind = kind.replace("struct ", "");
    let kind = kind.trim_end();
    let good = match kind.trim_start_matches("const ") {
        "chipfork_range" => return ("range(buffer, 0, 8)".into(), Some("range(NULL, 0, 8)")),
        "chipfork_array" => {
            return (
                "chipfork_host_array((int32_t[]){0}, 1)".into(),
                Some("chipfork_host_array(NULL, 1)"),
            );
        }
        // What a receive has got may be ignored.
        "uint32_t *" | "size_t *" if ["source", "received"].contains(&name) => {
            return ("NULL".into(), None);
        }
        _ if ["destroy", "user_data"].contains(&name) => return ("NULL".into(), None),
        _ if name == "device" => return ("0".into(), None),
        "chipfork_ready_fn" => "callback".into(),
        "chipfork_input_value *" => "&(chipfork_input_value){0}".into(),
        "chipfork_offer *" => "&(chipfork_offer){{0}}".into(),
        "chipfork_worker_id" => return ("chip(0)".into(), None),
        "chipfork_element" => return ("CHIPFORK_I32".into(), None),
        "uint32_t" => return ("0".into(), None),
        // Taking no handle is allowed.
        "chipfork_task **" => return ("NULL".into(), None),
        "chipfork_kernel_fn" => "function".into(),
        _ if !kind.ends_with('*') => return ("1".into(), None),
        "char *" => r#""text""#.into(),
        "void *" => "(char[8]){0}".into(),
        "chipfork_range *" => "(chipfork_range[]){{buffer, 0, 8}}".into(),
        "chipfork_signal *" => "a_signal".into(),
        _ if HEADER.contains(&format!("`sizeof({})`", pointee(kind))) => {
            format!("SIZED({})", pointee(kind))
        }
        _ if kind.contains("chipfork_") && !kind.ends_with("**") && is_input => name.into(),
        _ => format!("&({}){{0}}", kind.strip_suffix('*').unwrap()),
    };
    (good, Some("NULL"))
}

fn pointee(kind: &str) -> &str {
    kind.trim_start_matches("const ").trim_end_matches(['*', ' '])
}

/// The name and parameters of each function that returns a status, but for those on errors.
fn functions() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    let declarations = HEADER.split("\nchipfork_status ").skip(1);
    declarations
        .map(|declaration| declaration.split_once('(').unwrap())
        .filter(|(name, _)| !["chipfork_error_status", "chipfork_catching"].contains(name))
        .map(|(name, rest)| {
            (name, rest.split(')').next().unwrap().split(',').map(str::trim).collect())
        })
}

#[test]
fn every_function_refuses_each_null_pointer() {
    let Some(prefix) = Prefix::install() else { return };
    let mut files = BTreeMap::<_, String>::new();
    for (function, parameters) in functions() {
        let file = match function {
            "chipfork_launch" => "on_device.h",
            _ if function.starts_with("chipfork_answer_") => "in_kernel.h",
            _ if function.starts_with("chipfork_context_") => "in_kernel.h",
            _ if function.starts_with("chipfork_comm_") => "in_kernel.h",
            _ => "in_main.h",
        };
        let (good, nulls): (Vec<_>, Vec<_>) = parameters.into_iter().map(arguments).unzip();
        assert!(nulls.iter().any(Option::is_some), "{function} has no pointer");
        for (position, null) in nulls.into_iter().enumerate() {
            let Some(null) = null else { continue };
            let mut call = good.clone();
            call[position] = null.into();
            *files.entry(file).or_default() +=
                &format!("REFUSED({function}({}));\n", call.join(", "));
        }
    }
    for (name, calls) in files {
        std::fs::write(prefix.path().join(name), calls).unwrap();
    }
    assert_eq!(prefix.build_and_run("tests/c/programs/nulls.c", &[]), "");
}
