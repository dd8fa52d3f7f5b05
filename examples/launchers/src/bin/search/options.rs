//! The command line.

use std::path::PathBuf;

use chipfork::backend::BuiltIn;
use clap::Parser;

/// Finds the rows of a matrix with the highest cosine similarity to one of them.
#[derive(Parser)]
#[command(name = "search", version, allow_negative_numbers = true)]
pub struct Options {
    /// A .npy, .npz or safetensors file, or a model's folder or index. Without one, a generated matrix is searched and checked
    pub file: Option<PathBuf>,
    /// The tensor to search, if there are several usable matrices
    #[arg(long, value_name = "NAME", requires = "file")]
    pub tensor: Option<String>,
    /// The query row, counted from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub row: usize,
    /// The most matches to print
    #[arg(long, value_name = "K", default_value_t = 10)]
    pub top: usize,
    /// The number of chips that share the rows [default: 2, or a backend's only device]
    #[arg(long, value_name = "C", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub chips: Option<u8>,
    /// The kind of chip: cpu, opencl, cuda or hip
    #[arg(long, value_name = "NAME", default_value_t)]
    pub backend: BuiltIn,
    /// The number of each chip's device. With 0,0 two chips share the first
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "chips")]
    pub devices: Option<Vec<u32>>,
    /// Print only {"rows": [...], "scores": [...]}
    #[arg(long)]
    pub json: bool,
}
