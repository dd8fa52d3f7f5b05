//! Buffers of every backing, and the kernels that many tests use.

use std::path::PathBuf;

use chipfork::{Backing, Buffer, Grant, Out, Pod, Runtime};
use chipfork_tests::GateKey;

pub const BACKINGS: [Backing; 4] =
    [Backing::ForkShm, Backing::PosixShm, Backing::DeviceMalloc, Backing::VmmWindow];

/// Device memory is chip 0's, and every other chip may read and write a window.
pub fn allocate<T: Pod>(rt: &Runtime, backing: Backing, len: usize) -> chipfork::Result<Buffer<T>> {
    let peers: Vec<_> = (1..rt.chips().len()).map(|peer| (peer, Grant::ReadWrite)).collect();
    allocate_on(rt, 0, &peers, backing, len)
}

pub fn allocate_on<T: Pod>(
    rt: &Runtime,
    owner: usize,
    peers: &[(usize, Grant)],
    backing: Backing,
    len: usize,
) -> chipfork::Result<Buffer<T>> {
    match backing {
        Backing::ForkShm => rt.fork_shm(len),
        Backing::PosixShm => rt.posix_shm(len),
        Backing::DeviceMalloc => rt.chip(owner)?.device_malloc(len),
        _ => rt.chip(owner)?.vmm_window(len, peers).map(|window| window.clone()),
    }
}

/// The file behind a `POSIX_SHM` buffer.
pub fn path_of<T: Pod>(buffer: &Buffer<T>) -> PathBuf {
    format!("/dev/shm{}", buffer.name().expect("a named object")).into()
}

pub fn sum(values: &[u32]) -> u32 {
    values.iter().sum()
}

pub fn add(values: &mut [u32], amount: u32) {
    values.iter_mut().for_each(|value| *value += amount);
}

pub fn set(mut values: Out<u32>, value: u32) {
    values.fill(value);
}

pub fn assign(source: &[u32], mut destination: Out<u32>) {
    destination.copy_from_slice(source);
}

pub fn address(values: &[u32]) -> usize {
    values.as_ptr() as usize
}

pub fn sum_after(gate: GateKey, values: &[u32]) -> u32 {
    gate.pass();
    sum(values)
}

pub fn set_after(gate: GateKey, values: Out<u32>, value: u32) {
    gate.pass();
    set(values, value);
}

/// Writes 99 everywhere, and fails with `message`.
pub fn spoil(values: Out<u32>, message: String) -> Result<(), String> {
    set(values, 99);
    Err(message)
}
