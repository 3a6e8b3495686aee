//! Typed calls: a value arrives as it was sent, or its call fails.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsString};
use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ops::Bound;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::rpc::connected;
use crate::support::*;

/// What comes of reading `value` as an `R`: as a request, and as a reply.
fn received<R: DeserializeOwned>(value: &(impl Serialize + ?Sized)) -> [io::Result<R>; 2] {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let mut call = client.start_value(value).unwrap();
    let request = server.receive().unwrap();
    let argument = request.value();
    request.reply_value(value).unwrap();
    [argument, call.wait_value()]
}

#[track_caller]
fn arrives_as<R: DeserializeOwned + PartialEq + Debug>(value: &(impl Serialize + ?Sized), expected: &R) {
    received::<R>(value).into_iter().for_each(|value| assert_eq!(&value.unwrap(), expected));
}

#[track_caller]
fn arrives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    arrives_as(&value, &value);
}

#[track_caller]
fn is_refused_as<R: DeserializeOwned + Debug>(value: &impl Serialize) {
    received::<R>(value).into_iter().for_each(|value| fails(value, ErrorKind::InvalidData, "the message is no"));
}

macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

types! {
    enum Order { Deposit { cents: i64 }, Withdraw { cents: i64 }, Close }
    struct Transfer { from: u32, to: u32 }
}

#[test]
fn a_leaf_or_a_container_of_another_type_is_refused() {
    is_refused_as::<u64>(&10_000_i64);
    is_refused_as::<i64>(&10_000_u64);
    is_refused_as::<u64>(&7_u32);
    is_refused_as::<i8>(&200_u8);
    is_refused_as::<bool>(&1_u8);
    is_refused_as::<[u8; 4]>(&1.5_f32);
    is_refused_as::<String>(&'x');
    is_refused_as::<Vec<u8>>(&"text");
    is_refused_as::<Vec<u32>>(&Some(3_u32));
    is_refused_as::<Option<u32>>(&0_u32);
    is_refused_as::<(u32, u8)>(&(1_u8, 2_u32));
    is_refused_as::<Vec<(u8, u32)>>(&vec![(1_u8, 200_u8, 5_u32)]);
    is_refused_as::<Vec<(u32, u32)>>(&(vec![1_u32], 2_u32));
    is_refused_as::<BTreeMap<u8, Vec<u64>>>(&BTreeMap::from([(1_u8, vec![]), (2, vec![4_i64])]));
}

#[test]
fn an_enum_whose_variants_have_moved_is_refused() {
    types! {
        enum Grown { Open(u32), Deposit { cents: i64 }, Withdraw { cents: i64 } }
        enum Swapped { Withdraw { cents: i64 }, Deposit { cents: i64 } }
        enum Renamed { Pay { cents: i64 } }
        enum Longer { Deposit { cents: i64 }, Withdraw { cents: i64 }, Close, Audit }
    }
    is_refused_as::<Order>(&Grown::Deposit { cents: 500 });
    is_refused_as::<Grown>(&Order::Deposit { cents: 500 });
    is_refused_as::<Grown>(&Order::Withdraw { cents: 500 });
    is_refused_as::<Order>(&Swapped::Withdraw { cents: 500 });
    is_refused_as::<Order>(&Renamed::Pay { cents: 500 });
    is_refused_as::<Order>(&Longer::Audit);
    is_refused_as::<Order>(&2_u32);
    arrives_as(&Longer::Close, &Order::Close);
}

#[test]
fn a_struct_whose_fields_have_moved_is_refused() {
    types! {
        struct Swapped { to: u32, from: u32 }
        struct Renamed { from: u32, amount: u32 }
        struct Ping;
        struct Shutdown;
    }
    is_refused_as::<Transfer>(&Swapped { to: 1, from: 2 });
    is_refused_as::<Vec<Transfer>>(&vec![Renamed { from: 1, amount: 2 }]);
    is_refused_as::<Transfer>(&(1_u32, 2_u32));
    is_refused_as::<Shutdown>(&Ping);
    arrives(Ping);
}

#[test]
fn borrowed_and_owned_forms_of_a_value_agree() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Borrowed<'a> {
        key: &'a str,
        bytes: &'a [u8],
    }
    types! {
        struct Owned { key: String, bytes: Vec<u8> }
    }
    let (borrowed, owned) = (Borrowed { key: "key", bytes: b"abc" }, Owned { key: "key".into(), bytes: b"abc".into() });
    arrives_as("text", &String::from("text"));
    arrives_as(&format_args!("{}", 12), &String::from("12"));
    arrives_as(&[1_u32, 2][..], &vec![1_u32, 2]);
    arrives_as(&BTreeSet::from([1_u32, 2]), &vec![1_u32, 2]);
    arrives_as(&borrowed, &owned);

    let (_dog, (server, client, _)) = (watchdog(), connected());
    let _call = client.start_value(&owned).unwrap();
    assert_eq!(server.receive().unwrap().value::<Borrowed>().unwrap(), borrowed);
}

#[test]
fn the_types_of_the_standard_library_arrive() {
    arrives((true, -1_i8, -2_i16, -3_i32, i64::MIN, i128::MIN, 1_u8, 2_u16, 3_u32, u64::MAX, u128::MAX, 4_usize));
    arrives((0.5_f32, 0.25_f64, 'ы', (), PhantomData::<u8>, [7_u8; 32], Some(Some(None::<u8>)), 1..5, 1..=5));
    arrives((Duration::new(1, 2), SystemTime::now(), Bound::Excluded(3), [Ok(1), Err(String::from("no"))]));
    arrives((CString::from(c"c"), OsString::from("os"), PathBuf::from("/path"), std::num::NonZeroU8::MAX));
    arrives(["127.0.0.1:1", "[::1]:2"].map(|text| text.parse::<SocketAddr>().unwrap()));
    arrives(BTreeMap::from([(1, vec![Order::Close, Order::Withdraw { cents: 5 }]), (2, vec![])]));
}

#[test]
fn aliases_and_conversions_work_and_are_still_checked() {
    types! {
        enum Aliased {
            #[serde(alias = "Add", alias = "Pay")]
            Deposit { #[serde(alias = "amount", alias = "sum")] cents: i64 },
            Withdraw { cents: i64 },
            #[serde(alias = "Bye")]
            Close,
        }
        struct Route { #[serde(alias = "a")] from: u32, #[serde(alias = "z")] to: u32, #[serde(skip)] hops: u8 }
        struct Swapped { to: u32, from: u32 }
        #[serde(from = "u32")]
        struct Id(u32);
    }
    impl From<u32> for Id {
        fn from(number: u32) -> Self {
            Self(number)
        }
    }
    arrives([Aliased::Deposit { cents: 1 }, Aliased::Withdraw { cents: 2 }, Aliased::Close]);
    arrives_as(&Order::Withdraw { cents: 2 }, &Aliased::Withdraw { cents: 2 });
    arrives_as(&Transfer { from: 1, to: 2 }, &Route { from: 1, to: 2, hops: 0 });
    is_refused_as::<Route>(&Swapped { to: 1, from: 2 });
    arrives(Id(5));
}

#[test]
fn an_alias_may_be_a_name_in_another_type_of_the_message() {
    types! {
        struct Item { id: u32 }
        struct Purchase { #[serde(alias = "id")] purchase_id: u32, item: Item }
        enum Status { #[serde(alias = "Ok")] Success, Other { #[serde(alias = "id")] other_id: u32, item: Item } }
    }
    arrives(Purchase { purchase_id: 1, item: Item { id: 2 } });
    arrives(Ok::<_, u8>([Status::Success, Status::Other { other_id: 1, item: Item { id: 2 } }]));
}

#[test]
fn an_attribute_that_the_format_cannot_carry_is_named() {
    types! {
        struct Sparse { #[serde(default, skip_serializing_if = "Option::is_none")] note: Option<u8>, count: u8 }
        struct Flat { #[serde(flatten)] transfer: Transfer }
        #[serde(tag = "kind")]
        enum Tagged { One { count: u8 } }
        #[serde(tag = "kind", content = "count")]
        enum Adjacent { One(u8) }
        #[serde(untagged)]
        enum Untagged { One(u8) }
    }
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let (sparse, flat) = (Sparse { note: None, count: 1 }, Flat { transfer: Transfer { from: 1, to: 2 } });
    fails(client.start_value(&sparse), ErrorKind::InvalidInput, "skip_serializing_if)] leaves out the field `note`");
    let mut call = client.start(b"").unwrap();
    fails(server.receive().unwrap().reply_value(&flat), ErrorKind::InvalidInput, "#[serde(flatten)]");
    fails(call.wait(), ErrorKind::Other, "#[serde(flatten)]");
    arrives(Sparse { note: Some(0), count: 1 });

    fn is_explained<T: Serialize + DeserializeOwned + Debug>(value: T, attribute: &str) {
        received::<T>(&value).into_iter().for_each(|value| fails(value, ErrorKind::InvalidData, attribute));
    }
    is_explained(Tagged::One { count: 1 }, "#[serde(tag)]");
    is_explained(Adjacent::One(1), "#[serde(tag)]");
    is_explained(Untagged::One(1), "#[serde(untagged)]");
}

#[test]
fn the_check_takes_nothing_from_the_longest_message_and_does_not_show_in_its_bytes() {
    types! {
        struct Blob { bytes: Vec<u8> }
    }
    // Its length takes three bytes.
    arrives(Blob { bytes: pattern(0, (255 << 10) - 3) });

    let (_dog, (server, client, _)) = (watchdog(), connected());
    let mut call = client.start_value(&Transfer { from: 1, to: 2 }).unwrap();
    let request = server.receive().unwrap();
    assert_eq!(request.bytes(), [1, 2]);
    request.reply(&[3, 4]).unwrap();
    assert_eq!(call.wait_value::<Transfer>().unwrap(), Transfer { from: 3, to: 4 });
}

#[test]
fn a_value_with_more_variants_than_its_trailer_lists_is_still_checked() {
    /// One of a thousand variants, which are named after their number plus `SHIFT`.
    #[derive(Debug, PartialEq)]
    struct Wide<const SHIFT: usize>(usize);
    static NAMES: std::sync::LazyLock<Vec<&str>> =
        std::sync::LazyLock::new(|| (0..1001).map(|number| &*number.to_string().leak()).collect());

    impl<const SHIFT: usize> Serialize for Wide<SHIFT> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_unit_variant("Wide", self.0 as u32, NAMES[self.0 + SHIFT])
        }
    }
    impl<'de> Deserialize<'de> for Wide<0> {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_enum("Wide", &NAMES, Wide(0))
        }
    }
    impl<'de> serde::de::Visitor<'de> for Wide<0> {
        type Value = Self;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("a variant")
        }

        fn visit_enum<A: serde::de::EnumAccess<'de>>(self, access: A) -> Result<Self, A::Error> {
            access.variant().map(|(number, _)| Self(number))
        }
    }
    let many = || (0..1000).map(Wide::<0>).collect::<Vec<_>>();
    arrives(many());
    is_refused_as::<(Vec<Wide<0>>, Wide<0>)>(&(many(), Wide::<1>(999)));
}
