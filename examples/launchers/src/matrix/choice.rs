//! Picks one matrix among a file's named arrays.

use std::cmp::Reverse;

use super::Cause;
use super::layout::Layout;

/// An array's name, and its layout or why it is no usable matrix.
pub type Array = (String, Result<Layout, Cause>);

/// The array with this `name`, or without a name the only usable matrix.
pub fn choose(mut arrays: Vec<Array>, name: Option<&str>) -> Result<(String, Layout), Cause> {
    if let Some(position) = arrays.iter().position(|(known, _)| Some(known.as_str()) == name) {
        let (name, layout) = arrays.swap_remove(position);
        return match layout {
            Ok(layout) => Ok((name, layout)),
            Err(cause) => Err(cause.within("tensor", &name)),
        };
    }
    let (mut usable, mut refused) = (Vec::new(), Vec::new());
    for (known, layout) in arrays {
        match layout {
            Ok(layout) => usable.push((known, layout)),
            Err(cause) if cause.is_other_kind_of_array() => refused.push((known, cause)),
            // A damaged array may be the one that the user means.
            Err(cause) => return Err(cause.within("tensor", &known)),
        }
    }
    // Largest first: messages show only a few, and a model's embeddings tend to be its largest.
    usable.sort_by_key(|(_, layout)| Reverse(layout.rows * layout.columns));
    let candidates = usable.iter().map(|(known, _)| known.clone()).collect();
    match (name, usable.len()) {
        (Some(name), _) => Err(Cause::UnknownTensor { name: name.to_owned(), candidates }),
        (None, 0) => Err(no_matrix(refused)),
        (None, 1) => Ok(usable.remove(0)),
        (None, _) => Err(Cause::AmbiguousTensor { candidates }),
    }
}

/// Explains the array that comes nearest to being a matrix.
fn no_matrix(refused: Vec<(String, Cause)>) -> Cause {
    let is_far = |(_, cause): &(String, Cause)| matches!(cause, Cause::NotTwoDimensional { .. });
    match refused.into_iter().min_by_key(is_far) {
        Some((name, cause)) => Cause::NoMatrix(Box::new(cause.within("tensor", &name))),
        None => Cause::NoTensors,
    }
}
