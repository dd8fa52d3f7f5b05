//! Values that need a self-describing encoding, with and without `Json`.

use std::collections::BTreeMap;

use chipfork::{Code, Context, Json};
use chipfork_tests::{Rig, assert_says, failure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(f64),
    Words(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Stop { after: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened {
    #[serde(flatten)]
    rest: BTreeMap<String, u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    second: Option<u8>,
}

/// It crosses in a `Json`. Without one, it is refused as a parameter and as a result.
fn needs_json<T>(rt: &Rig, value: T) -> chipfork::Result<()>
where
    T: Clone + std::fmt::Debug + PartialEq + Serialize + DeserializeOwned + 'static,
{
    let (host, wrapped) = (rt.host(0)?, Json(value.clone()));
    assert_eq!(host.submit(&rt.kernel(|it: Json<T>| it)?, (&wrapped,))?.wait()?, wrapped);

    let (take, give) = (rt.kernel(|_: Box<T>| ())?, rt.kernel(|it: Json<T>| Box::new(it.0))?);
    let taken = host.submit(&take, (Box::new(value),)).and_then(|task| task.wait());
    assert_says(&failure(taken, Code::InvalidArgument), &["`chipfork::Json`"]);
    let given = host.submit(&give, (&wrapped,))?.wait();
    assert_says(&failure(given, Code::InvalidArgument), &["`chipfork::Json`"]);
    Ok(())
}

#[test]
fn what_the_usual_encoding_cannot_carry_crosses_as_json_and_is_refused_without()
-> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    needs_json(&rt, vec![Untagged::Number(0.5), Untagged::Words(vec!["é".into()])])?;
    needs_json(&rt, Tagged::Stop { after: u64::MAX })?;
    needs_json(&rt, Flattened { rest: [("a".into(), 1)].into() })?;
    needs_json(&rt, Some(BTreeMap::from([(1, Sparse { first: None, second: Some(2) })])))?;
    needs_json(&rt, json!({"a": [1, null, {"b": "c"}]}))
}

#[test]
fn a_skipped_field_is_not_read_from_the_bytes_that_follow() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let kernel = rt.kernel(|it: (Sparse, Option<Option<u8>>)| it)?;
    // Its bytes, 1 5 1 1 0, are also those of `(Sparse { Some(5), Some(1) }, None)`.
    let sparse = Sparse { first: None, second: Some(5) };
    let refused = rt.host(0)?.submit(&kernel, ((sparse, Some(Some(0))),));
    assert_says(&failure(refused, Code::InvalidArgument), &["`first`", "skip_serializing_if"]);
    let full = (Sparse { first: Some(1), second: Some(2) }, None);
    assert_eq!(rt.host(0)?.submit(&kernel, (&full,))?.wait()?, full);
    Ok(())
}

#[test]
fn floats_in_json_arrive_exactly_or_are_refused() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, echo) = (rt.host(0)?, rt.kernel(|it: Json<Vec<Option<f64>>>| it)?);
    let mut random = fastrand::Rng::with_seed(1);
    let floats =
        (0..1000).map(|_| Some(f64::from_bits(random.u64(..))).filter(|it| it.is_finite()));
    let floats = Json(floats.collect::<Vec<_>>());
    assert!(host.submit(&echo, (&floats,))?.wait()? == floats);
    for float in [f64::NAN, f64::NEG_INFINITY] {
        let error = failure(host.submit(&echo, (Json(vec![Some(float)]),)), Code::InvalidArgument);
        assert_says(&error, &[&format!("JSON has no number {float}")]);
    }
    Ok(())
}

#[test]
fn json_can_be_a_field_and_an_item() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let kernel = rt.kernel(|context: &Context, (times, it): (u8, Json<Json<Untagged>>)| {
        (0..times).try_for_each(|_| context.emit(&it.0))
    })?;
    let number = Json(Untagged::Number(1.0));
    let task = rt.host(0)?.submit(&kernel, ((2, Json(number.clone())),))?;
    let items = task.items::<Json<Untagged>>().collect::<chipfork::Result<Vec<_>>>()?;
    assert_eq!(items, [number.clone(), number.clone()]);
    assert_eq!(serde_json::to_string(&number).unwrap(), "1.0");
    Ok(())
}
