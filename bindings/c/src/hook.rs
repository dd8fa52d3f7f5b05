//! Running a C init hook in a worker.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::transmute;

use chipfork::{Result, WorkerInfo};
use serde::{Deserialize, Serialize};

use crate::context::{aligned, chipfork_worker_info};
use crate::error::outcome_of;
use crate::foreign::{Owned, chipfork_destroy_fn};
use crate::function::Function;
use crate::status::chipfork_status;

/// Runs in every worker, and again in each replacement. What it stores in `state` is that worker's
/// state. `config` is aligned for any scalar, and lasts for the call.
pub type chipfork_init_fn = Option<
    unsafe extern "C-unwind" fn(
        worker: *const chipfork_worker_info,
        config: *const c_void,
        config_bytes: usize,
        state: *mut *mut c_void,
    ) -> chipfork_status,
>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Hook {
    pub(crate) init: Option<Function>,
    pub(crate) destroy: Option<Function>,
    pub(crate) config: Vec<u8>,
}

/// Makes the worker's state.
pub(crate) fn run(worker: &WorkerInfo, Hook { init, destroy, config }: Hook) -> Result<Owned> {
    crate::comm::keep(worker);
    let address = |function: Option<Function>| function.map_or(Ok(0), |it| it.load());
    // SAFETY: the application gave them as functions of these types, and 0 is `None`.
    let (init, destroy) = unsafe {
        (
            transmute::<usize, chipfork_init_fn>(address(init)?),
            transmute::<usize, chipfork_destroy_fn>(address(destroy)?),
        )
    };
    let mut state = std::ptr::null_mut();
    if let Some(init) = init {
        let (worker, copy) = (chipfork_worker_info::from(worker), aligned(&config));
        // SAFETY: every pointer lasts for the call.
        outcome_of(&mut || unsafe {
            init(&worker, copy.as_ptr().cast(), config.len(), &mut state)
        })?;
    }
    // SAFETY: the application gave it as the destructor of what its hook stores.
    Ok(unsafe { Owned::new(state, destroy) })
}
