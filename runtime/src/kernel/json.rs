//! Values whose types need a self-describing encoding.

use chipfork_protocol::codec::Strict;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::Value;

/// A [`Value`] that travels as JSON. It is for the serde types that the usual, faster encoding cannot
/// carry: `serde_json::Value`, and those with `untagged`, `tag`, `flatten` or `skip_serializing_if`.
///
/// It can be a parameter, a result, an item, a hook's configuration, or a field of any of those.
/// JSON's limits apply: NaN, infinities, maps with compound keys and more than 127 levels of nesting
/// give `INVALID_ARGUMENT`, and `Some(None)` arrives as `None`.
///
/// ```
/// use chipfork::{Json, Runtime};
/// use serde_json::{Value, json};
///
/// # fn main() -> chipfork::Result<()> {
/// let rt = Runtime::builder().hosts(1).start()?;
/// let name = rt.kernel(|Json(request): Json<Value>| Json(request["name"].clone()))?;
/// let task = rt.host(0)?.submit(&name, (Json(json!({"name": "Ada"})),))?;
/// assert_eq!(task.wait()?.0, "Ada");
/// # rt.close() }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: Serialize + DeserializeOwned> Value for Json<T> {}

/// In a format for people, such as JSON itself, it is just its `T`.
impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        let text = serde_json::to_string(&Strict::<_, true>(&self.0));
        serializer.serialize_str(&text.map_err(ser::Error::custom)?)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return T::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        serde_json::from_str(&text).map(Self).map_err(de::Error::custom)
    }
}
