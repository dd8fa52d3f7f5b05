//! chipfork's C API. It translates, and holds no policy.
//!
//! `include/chipfork.h` is generated from these files, so types have their C names, and the
//! comments on exported items are written for C programmers.
//!
//! Every function requires the same of its caller. The SAFETY comments call this "the API's
//! contract": a pointer is null, or points to as much as its type and count say; text ends in a
//! NUL; and a handle has not been released.
#![allow(non_camel_case_types)]

// The header has its items in this order. Blank lines keep rustfmt from sorting them.
mod version;

mod status;

mod error;

mod options;

mod worker_id;

mod runtime;

mod memory;

mod state;

mod kernel;

mod context;

mod answer;

mod offer;

mod stream;

mod reduction;

mod group;

mod recording;

mod graph;

mod comm;

mod task;

mod completion;

mod items;

mod event;

mod persistent;

mod testing;

mod boundary;
mod callbacks;
mod element;
mod foreign;
mod function;
mod hook;
mod maps;
mod output;
mod supervisor;
