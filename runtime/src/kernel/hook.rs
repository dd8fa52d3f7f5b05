//! Init hooks, which make a worker's state.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use chipfork_protocol::codec;
use chipfork_worker::context::InitFn;
use chipfork_worker::image::Recipe;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::into_error;
use super::stateless::{check_stateless, recreate};
use crate::{Result, WorkerInfo};

/// An init hook in two forms: a recipe for an Exec start, and a closure for a Fork start.
pub(crate) struct Hook {
    pub(crate) recipe: Result<Recipe<InitFn>>,
    pub(crate) closure: InitFn,
}

impl Hook {
    pub(crate) fn new<F, C, S, E>(hook: Arc<F>, config: &C) -> Result<Self>
    where
        F: Fn(&WorkerInfo, C) -> Result<S, E> + Send + Sync + 'static,
        C: Serialize + DeserializeOwned + 'static,
        S: 'static,
        E: Display + 'static,
    {
        let config = codec::encode(config)?;
        // SAFETY: a recipe is made of this only after `check_stateless`.
        let load =
            |config: &[u8]| Ok(configure(Arc::new(unsafe { recreate::<F>() }), config.into()));
        let recipe = check_stateless::<F>().and_then(|()| Recipe::new(load, config.clone()));
        Ok(Self { recipe, closure: configure(hook, config) })
    }
}

fn configure<C: DeserializeOwned, S: 'static, E: Display + 'static>(
    hook: Arc<impl Fn(&WorkerInfo, C) -> Result<S, E> + Send + Sync + 'static>,
    config: Vec<u8>,
) -> InitFn {
    Box::new(move |worker| {
        let state = hook(worker, codec::decode(&config)?).map_err(into_error)?;
        Ok(Box::new(state) as Box<dyn Any>)
    })
}
