//! Values that a program has saved with serde still load after their types have gained fields.

use chipfork::{ChipInfo, RestartPolicy};
use serde_json::{from_value, json};

#[test]
fn a_restart_policy_of_0_1_0_loads() {
    let saved = json!({
        "scope": "Group", "hand_over": false, "restarts": 32,
        "period": {"secs": 60, "nanos": 0},
        "first_delay": {"secs": 0, "nanos": 10_000_000},
        "longest_delay": {"secs": 1, "nanos": 0},
    });
    assert_eq!(from_value::<RestartPolicy>(saved).unwrap(), RestartPolicy::group());
}

#[test]
fn a_chips_description_of_0_1_0_loads() {
    let saved = json!({
        "backend": "cpu", "name": "", "identity": "", "memory": 7, "copy_engines": 0,
        "window_granularity": 0,
        "capabilities": {
            "windows": false, "host_addressable": false, "source_language": null, "modules": false,
            "native_stream": false, "registers_host_memory": false,
        },
    });
    let mut expected = ChipInfo::default();
    (expected.backend, expected.memory) = ("cpu".into(), 7);
    assert_eq!(from_value::<ChipInfo>(saved).unwrap(), expected);
}
