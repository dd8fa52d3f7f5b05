//! Where a matrix lies in its file, whatever the format.

use super::Cause;
use super::element::Element;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    RowMajor,
    ColumnMajor,
}

/// A matrix that is not empty, and whose byte offsets all fit in `usize`.
#[derive(Debug)]
pub struct Layout {
    pub rows: usize,
    pub columns: usize,
    pub element: Element,
    pub order: Order,
    pub offset: u64,
}

impl Layout {
    /// A wrong number of dimensions is reported before an unsupported `element`.
    pub fn new(
        shape: &[usize],
        element: Result<Element, Cause>,
        order: Order,
        offset: u64,
    ) -> Result<Self, Cause> {
        let &[rows, columns] = shape else {
            return Err(Cause::NotTwoDimensional { shape: shape.to_vec() });
        };
        let element = element?;
        if rows == 0 || columns == 0 {
            return Err(Cause::EmptyMatrix { rows, columns });
        }
        rows.checked_mul(columns)
            .and_then(|count| count.checked_mul(element.size()))
            .and_then(|bytes| bytes.checked_add(usize::try_from(offset).ok()?))
            .ok_or(Cause::ShapeOverflow { rows, columns })?;
        // A single row or column is stored the same way in both orders.
        let order = if rows == 1 || columns == 1 { Order::RowMajor } else { order };
        Ok(Self { rows, columns, element, order, offset })
    }

    /// The byte offset of the element at `index`, counted in the file's order.
    pub fn offset_of(&self, index: usize) -> u64 {
        self.offset + (index * self.element.size()) as u64
    }

    /// The offset just past the last element.
    pub fn end(&self) -> u64 {
        self.offset_of(self.rows * self.columns)
    }
}
