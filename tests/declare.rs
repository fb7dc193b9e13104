//! The forms of `message!`, and what the compiler says of the usual mistakes.

mod common;

use std::process::Command;

use ringshard::message::{Checked, Headed, Text};
use ringshard::{Error, Message, Queue};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

#[derive(Debug, PartialEq)]
enum Side {
    Buy = 1,
    Sell = -1,
}
ringshard::message!(enum Side: i8 { Buy, Sell });

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
struct Cents(i64);
ringshard::message!(Cents(i64), type_id = 2);

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Order {
    price: Cents,
    symbol: Text<6>,
    side: Checked<Side>,
    is_last: Checked<bool>,
}
ringshard::message!(Order { price, symbol, side, is_last }, type_id = 1);

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Scan {
    time_ns: u64,
}
ringshard::message!(Scan { time_ns, ..ranges: [f32] }, type_id = 3);

/// It compiles beside names that hide those of the prelude.
#[allow(unused)]
mod shadowed {
    macro_rules! assert {
        () => {};
    }
    struct Sized;

    #[derive(super::FromBytes, super::IntoBytes, super::KnownLayout, super::Immutable)]
    #[repr(C)]
    struct Copy {
        r#type: u8,
        check: u8,
    }
    ringshard::message!(Copy { r#type, check }, type_id = 4);
}

#[test]
fn a_bad_value_is_an_error() {
    assert_eq!(Order::TYPE.to_string(), "Order{price:i64,symbol:[char;6],side:i8,is_last:bool}");
    assert_eq!(Cents::TYPE.to_string(), "Cents{value:i64}");
    let good: Order = transmute!([[7, 0, 0, 0, 0, 0, 0, 0], *b"EURUSD\xff\x01"]);
    assert_eq!((good.price.0, good.symbol.get().unwrap()), (7, "EURUSD".into()));
    assert_eq!((good.side.get().unwrap(), good.is_last.get().unwrap()), (Side::Sell, true));
    let bad: Order = transmute!([[0; 8], *b"ab\xff\0\0\0\x02\x02"]);
    let errors = [bad.symbol.get().unwrap_err(), bad.side.get().unwrap_err(), bad.is_last.get().unwrap_err()];
    for (error, cause) in
        errors.iter().zip(["not UTF-8", "2 is no value of declare::Side", "2 is no value of bool"])
    {
        assert!(matches!(error, Error::Invalid(text) if text.contains(cause)), "{error}");
    }
    assert!(Text::<3>::new("a\0b").is_err() && Text::<3>::new("éé").is_err());
}

#[test]
fn a_tail_has_any_length() {
    let folder = common::folder();
    let queue = Queue::named("q").dir(folder.path()).capacity(4096);
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    assert_eq!(Headed::<Scan>::TYPE.to_string(), "Scan{time_ns:u64,ranges:[f32]}");
    for len in 0..=300 {
        let mut scan = sender.claim_slice::<Headed<Scan>>(300).unwrap();
        scan.time_ns = len as u64;
        scan.tail_mut().fill(0.5);
        scan.commit_first(len);
        let scan = receiver.try_recv::<Headed<Scan>>().unwrap();
        assert_eq!((scan.time_ns, scan.tail()), (len as u64, &vec![0.5; len][..]));
    }
}

#[test]
#[should_panic = "fewer elements were claimed"]
fn a_commit_is_no_longer_than_its_claim() {
    let folder = common::folder();
    let mut sender = Queue::named("q").dir(folder.path()).sender().unwrap();
    sender.claim_slice::<Headed<Scan>>(3).unwrap().commit_first(4);
}

/// What rustc says of a file that declares `T`.
fn errors(fields: &str, declaration: &str) -> String {
    let (folder, binary) = (tempfile::tempdir().unwrap(), std::env::current_exe().unwrap());
    let libraries = binary.parent().unwrap();
    let ours = libraries.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| {
        let name = path.file_name().unwrap().to_str().unwrap();
        name.starts_with("libringshard-") && name.ends_with(".rlib")
    });
    let newest = ours.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
    let text = format!(
        "use ringshard::zerocopy::{{self, FromBytes, Immutable, IntoBytes, KnownLayout}};
         pub enum E {{ Small = 1, Large = 300 }}
         #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)] #[zerocopy(crate = \"zerocopy\")]
         #[repr(C)] pub struct T {{ {fields} }}
         ringshard::message!({declaration});"
    );
    std::fs::write(
        folder.path().join("user.rs"),
        text.replace("crate = \"zerocopy", "crate = \"ringshard::zerocopy"),
    )
    .unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args([
        "--edition=2024",
        "--crate-type=lib",
        "--emit=metadata",
        "--error-format=short",
        "-Awarnings",
    ]);
    rustc.arg("--out-dir").arg(folder.path()).arg(folder.path().join("user.rs")).arg("-L").arg(libraries);
    String::from_utf8(rustc.arg(format!("--extern=ringshard={}", newest.display())).output().unwrap().stderr)
        .unwrap()
}

#[test]
fn a_mistake_is_an_error_that_names_the_field() {
    let many = Vec::from_iter((0..100).map(|index| format!("a_field_whose_name_is_as_long_as_any_{index}")));
    assert_eq!(
        errors(&(many.join(": u64, ") + ": u64"), &format!("T {{ {} }}, type_id = 1", many.join(","))),
        ""
    );
    for (fields, declaration, expected) in [
        ("id: u64, price: f64", "T { id }, type_id = 1", "missing field `price`"),
        ("id: u64, price: f64", "T { price }, type_id = 1", "missing field `id`"),
        ("id: u64, price: f64", "T { id, prize }, type_id = 1", "no field `prize`"),
        ("id: u64, price: f64", "T { price, id }, type_id = 1", "the field `id` of `T` is out of order"),
        ("id: u32, price: f64", "T { id, price }, type_id = 1", "a gap before the field `price`"),
        ("id: u64, size: u32", "T { id, size }, type_id = 1", "padding after the field `size`"),
        ("id: u8, is_last: bool", "T { id, is_last }, type_id = 1", "the field `is_last` of `T` is a `bool`"),
        ("id: u64, name: String", "T { id, name }, type_id = 1", "the field `name` of `T` is a `String`"),
        ("id: u64, pixels: [u8]", "T { id, ..pixels }, type_id = 1", "the slice `pixels` of `T`"),
        ("id: u16", "T { id, ..ranges: [f32] }, type_id = 1", "a gap before the tail `ranges`"),
        ("id: u8", "enum E: u8 { Small }", "`E::Large` not covered"),
        ("id: u8", "enum E: u8 { Small, Large }", "the variant `Large` does not fit a u8"),
    ] {
        let errors = errors(fields, declaration);
        assert!(errors.contains(expected), "no {expected:?} for {fields:?} in:\n{errors}");
    }
}
