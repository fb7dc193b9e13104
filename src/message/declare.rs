//! The macro that declares messages.

/// Declares a `#[repr(C)]` struct to be a [`Message`](crate::Message). List all its fields in order. `joins` lets a
/// [`Frame`](crate::Frame) count equal copies instead of storing them. Without a `type_id` the struct can only be a
/// [`Field`](crate::message::Field) of other messages.
///
/// The fields' names and types are recorded in each segment that the type is used on, so a program
/// that was built with other fields gets an error, and never misreads.
///
/// ```
/// use ringshard::message::{Checked, Text};
/// use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
///
/// enum Side { Buy = 1, Sell = 2 }
/// ringshard::message!(enum Side: u8 { Buy, Sell }); // for a `Checked<Side>`
///
/// #[derive(FromBytes, IntoBytes, Immutable)]
/// #[repr(transparent)]
/// struct Cents(i64);
/// ringshard::message!(Cents(i64)); // a newtype, which is recorded as what it wraps
///
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Order { price: Cents, symbol: Text<6>, side: Checked<Side>, is_last: Checked<bool> }
/// ringshard::message!(Order { price, symbol, side, is_last }, type_id = 1);
///
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Shot { time_ns: u64 }
/// ringshard::message!(Shot { time_ns, ..pixels: [u8] }, type_id = 2); // the message is a `Headed<Shot>`
///
/// // A struct can end in a slice itself, if no field is more aligned than that.
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Gradient { row: u32, values: [f32] }
/// ringshard::message!(Gradient { row, ..values }, type_id = 3, joins);
/// ```
///
/// A list that leaves a field out does not compile:
///
/// ```compile_fail
/// # use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Tick { id: u64, price: f64 }
/// ringshard::message!(Tick { id }, type_id = 1);
/// ```
#[macro_export]
macro_rules! message {
    // This needs none of the struct's traits, so its errors come even where a derive has failed. It gives the size.
    (@check $name:ident { $($field:ident)* }) => {{
        // A trait for each field, so that the error can have the field's name.
        $({
            #[diagnostic::on_unimplemented(
                message = "the field `{Name}` of `{Struct}` is a `{Self}`, which a message cannot hold",
                note = "use `Checked<bool>` for a bool, `Checked<E>` for an enum, and `Text<N>` for a string",
                note = "a struct or a newtype needs a `message!` of its own"
            )]
            trait IsField<Struct: ?::core::marker::Sized, Name> {}
            #[diagnostic::do_not_recommend]
            impl<S: ?::core::marker::Sized, N, F: $crate::message::Field + ?::core::marker::Sized> IsField<S, N> for F {}
            const fn check<S: ?::core::marker::Sized, N, F: IsField<S, N> + ?::core::marker::Sized>(_: N, _: fn(&S) -> &F) where N: ::core::marker::Copy {}
            mod __name {
                #[allow(non_camel_case_types)]
                #[derive(::core::clone::Clone, ::core::marker::Copy)]
                pub struct $field;
            }
            check(__name::$field, |value: &$name| &value.$field);
        })*
        let mut end = 0;
        $( ::core::assert!(
                ::core::mem::offset_of!($name, $field) >= end,
                ::core::concat!(
                    "the field `", ::core::stringify!($field), "` of `", ::core::stringify!($name),
                    "` is out of order: declare the struct #[repr(C)], and list its fields as they are declared"
                )
            );
            end = ::core::mem::offset_of!($name, $field) + $crate::message::Layout::size_of(|value: &$name| &value.$field);
        )*
        end = 0;
        $(
            ::core::assert!(
                ::core::mem::offset_of!($name, $field) == end,
                ::core::concat!(
                    "there is a gap before the field `", ::core::stringify!($field), "` of `", ::core::stringify!($name),
                    "`: list every field, and fill any padding with one such as `_pad: [u8; 4]`"
                )
            );
            end += $crate::message::Layout::size_of(|value: &$name| &value.$field);
        )*
        end
    }};
    (@sized $name:ident { $($field:ident)* }) => {
        #[allow(unused_mut, unused_assignments)]
        const _: () = {
            let end = $crate::message!(@check $name { $($field)* });
            // The compiler names any field that this leaves out.
            #[allow(unreachable_code, clippy::diverging_sub_expression)]
            let _ = || $name { $($field: ::core::unreachable!()),* };
            $(::core::assert!(
                end == ::core::mem::size_of::<$name>()
                    || end != ::core::mem::offset_of!($name, $field) + $crate::message::Layout::size_of(|value: &$name| &value.$field),
                ::core::concat!(
                    "there is padding after the field `", ::core::stringify!($field), "` of `", ::core::stringify!($name),
                    "`: fill it with a field such as `_pad: [u8; 4]`"
                )
            );)*
        };
    };
    (@fields $name:ident { $($field:ident)* }) => {
        $crate::message::Layout::begin()$(.field(::core::stringify!($field), |value: &$name| &value.$field))*
    };
    (@type $name:ident $id:expr, $layout:expr) => {
        $crate::message::MessageType::new($id, ::core::stringify!($name), &$layout)
    };
    (@message $name:ident $id:expr, $joins:literal) => {
        impl $crate::Message for $name {
            const TYPE: $crate::message::MessageType =
                $crate::message!(@type $name $id, <$name as $crate::message::Field>::FIELDS);
            const JOINS: bool = $joins;
        }
    };
    (enum $name:ident: $repr:ty { $($variant:ident),+ $(,)? }) => {
        const _: () = {$(
            ::core::assert!(
                $name::$variant as $repr as i128 == $name::$variant as i128,
                ::core::concat!("the variant `", ::core::stringify!($variant), "` does not fit a ", ::core::stringify!($repr))
            );
        )+};
        impl $crate::message::Enum for $name {
            type Repr = $repr;

            #[inline]
            fn to_repr(self) -> $repr {
                match self { $($name::$variant => $name::$variant as $repr,)+ }
            }

            #[inline]
            fn from_repr(number: $repr) -> ::core::option::Option<Self> {
                $(if number == $name::$variant as $repr { return ::core::option::Option::Some($name::$variant); })+
                ::core::option::Option::None
            }
        }
    };
    ($name:ident($inner:ty)) => {
        impl $crate::message::Field for $name {
            const FIELDS: $crate::message::Layout = {
                let _wraps_only_this: fn($inner) -> $name = $name;
                <$inner as $crate::message::Field>::FIELDS.aligned(::core::mem::align_of::<$name>())
            };
        }
    };
    ($name:ident($inner:ty), type_id = $id:expr $(,)?) => {
        $crate::message!($name($inner));
        impl $crate::Message for $name {
            const TYPE: $crate::message::MessageType =
                $crate::message!(@type $name $id, $crate::message::Layout::begin().field("value", |value: &$name| value).end());
        }
    };
    ($name:ident { $($field:ident),* $(,)? }) => {
        $crate::message!(@sized $name { $($field)* });
        impl $crate::message::Field for $name {
            const FIELDS: $crate::message::Layout =
                $crate::message!(@fields $name { $($field)* }).end().aligned(::core::mem::align_of::<$name>());
        }
    };
    ($name:ident { $($field:ident,)* ..$tail:ident $(,)? }) => {
        #[allow(unused_mut, unused_assignments)]
        const _: () = {
            let _ = $crate::message!(@check $name { $($field)* });
            $(::core::assert!(
                $crate::message::Layout::steps_by(|value: &$name| &value.$field, |value: &$name| &value.$tail),
                ::core::concat!(
                    "the slice `", ::core::stringify!($tail), "` of `", ::core::stringify!($name), "` would need padding, since `",
                    ::core::stringify!($field), "` is more aligned: take it out of the struct, and write `..", ::core::stringify!($tail),
                    ": [Item]` here"
                )
            );)*
        };
        impl $crate::message::Field for $name {
            const FIELDS: $crate::message::Layout = {
                let _lists_every_field = |$name { $($field: _,)* $tail: _ }: &$name| ();
                $crate::message!(@fields $name { $($field)* }).field(::core::stringify!($tail), |value: &$name| &value.$tail).end()
            };
        }
    };
    ($name:ident { $($field:ident,)* ..$tail:ident: [$item:ty] $(,)? }, type_id = $id:expr $(,)?) => {
        $crate::message!(@sized $name { $($field)* });
        const _: () = ::core::assert!(
            ::core::mem::size_of::<$name>().is_multiple_of(::core::mem::align_of::<$item>()),
            ::core::concat!("there is a gap before the tail `", ::core::stringify!($tail), "`: fill it with a field such as `_pad: [u8; 2]`")
        );
        impl $crate::message::Header for $name {
            type Item = $item;
            const TYPE: $crate::message::MessageType = $crate::message!(@type $name $id,
                $crate::message!(@fields $name { $($field)* })
                    .field(::core::stringify!($tail), |_: &$name| -> &[$item] { &[] })
                    .end()
                    .aligned(::core::mem::align_of::<$name>()));
        }
    };
    ($name:ident $fields:tt, type_id = $id:expr $(,)?) => {
        $crate::message!($name $fields);
        $crate::message!(@message $name $id, false);
    };
    ($name:ident $fields:tt, type_id = $id:expr, joins $(,)?) => {
        $crate::message!($name $fields);
        $crate::message!(@message $name $id, true);
    };
}
