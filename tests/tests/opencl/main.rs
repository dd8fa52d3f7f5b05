//! The OpenCL backend, on two PoCL devices.
#![allow(unsafe_code)]

mod conformance;
mod devices;
mod faults;
mod memory;
mod native;
mod programs;
mod support;
