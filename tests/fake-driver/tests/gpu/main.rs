//! The CUDA and HIP backends, run against the fake driver; and that driver's own checks.

mod calls;
mod communicator;
mod conformance;
mod cudarc_example;
mod devices;
mod events;
mod faults;
mod graphs;
mod host_functions;
mod launches;
mod leaks;
mod libraries;
mod library_streams;
mod persistent;
mod pinned;
mod pool;
mod reductions;
mod rig;
mod rules;
mod strictness;
