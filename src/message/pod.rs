//! Types that implement bytemuck's `Pod`, as messages and fields.
//!
//! zerocopy's traits may only be derived, and a derive needs them on every field, so no message can contain such a
//! type. [`PodAs`] stores a [`Field`] of the same size and alignment, and casts references to it with bytemuck.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Field, Layout, Message, MessageType};

/// A `T` that implements only [`bytemuck::Pod`], such as another crate's vector type, as a [`Field`]. With a
/// `TYPE_ID` it is also a [`Message`], whose one field is called `value`. It dereferences to `T`, in place.
///
/// `Pod` says nothing of a type's fields, so `F` describes them: it is what the channel records and compares, what
/// `ringshard dump` prints, and what a NumPy dtype must match.
///
/// ```
/// use ringshard::{Queue, message::PodAs};
/// # mod glam {
/// #     #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #     #[repr(C)]
/// #     pub struct Vec3 { pub x: f32, pub y: f32, pub z: f32 }
/// # }
///
/// type Position = PodAs<glam::Vec3, [f32; 3], 1>;
///
/// let queue = Queue::named("doc-pod");
/// queue.sender()?.send(&Position::new(glam::Vec3 { x: 1.0, y: 2.0, z: 3.0 }))?;
/// assert_eq!(queue.receiver()?.recv::<Position>()?.y, 2.0);
/// # Ok::<(), ringshard::Error>(())
/// ```
///
/// A program does not build unless `F` has the size of `T`:
///
/// ```compile_fail,E0080
/// ringshard::message::PodAs::<[f32; 3], [f32; 4]>::new([0.0; 3]);
/// ```
///
/// It must have its alignment too. Describe a SIMD type by a `#[repr(C, align(16))]` struct that is named in
/// [`message!`](crate::message!).
///
/// ```compile_fail,E0080
/// ringshard::message::PodAs::<u64, [u32; 2]>::new(0);
/// ```
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub struct PodAs<T, F, const TYPE_ID: i32 = 0> {
    fields: F,
    pod: PhantomData<T>,
}

impl<T: Pod, F: Field, const TYPE_ID: i32> PodAs<T, F, TYPE_ID> {
    /// Every cast evaluates this while compiling, so none can fail when it runs.
    const FITS: () = {
        assert!(size_of::<T>() > 0, "in PodAs<T, F>, T must not be empty");
        assert!(size_of::<F>() == size_of::<T>(), "in PodAs<T, F>, F must have the size of T");
        assert!(align_of::<F>() == align_of::<T>(), "in PodAs<T, F>, F must have the alignment of T");
    };

    /// Wraps a copy of `value`.
    #[inline]
    pub fn new(value: T) -> Self {
        let mut wrapped = Self::new_zeroed();
        *wrapped = value;
        wrapped
    }

    /// Views a slice of `T` as one that can be sent.
    #[inline]
    pub fn wrap_slice(values: &[T]) -> &[Self] {
        let () = Self::FITS;
        <[Self]>::ref_from_bytes(bytemuck::cast_slice(values)).expect("the sizes and alignments are equal")
    }

    /// Views a received slice as one of `T`.
    #[inline]
    pub fn peel_slice(wrapped: &[Self]) -> &[T] {
        let () = Self::FITS;
        bytemuck::cast_slice(wrapped.as_bytes())
    }

    /// Views a claimed slice as one of `T`.
    #[inline]
    pub fn peel_slice_mut(wrapped: &mut [Self]) -> &mut [T] {
        let () = Self::FITS;
        bytemuck::cast_slice_mut(wrapped.as_mut_bytes())
    }
}

impl<T: Pod, F: Field, const TYPE_ID: i32> Deref for PodAs<T, F, TYPE_ID> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let () = Self::FITS;
        bytemuck::from_bytes(self.fields.as_bytes())
    }
}

impl<T: Pod, F: Field, const TYPE_ID: i32> DerefMut for PodAs<T, F, TYPE_ID> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        let () = Self::FITS;
        bytemuck::from_bytes_mut(self.fields.as_mut_bytes())
    }
}

impl<T: Pod, F: Field, const TYPE_ID: i32> Field for PodAs<T, F, TYPE_ID> {
    const FIELDS: Layout = {
        let () = Self::FITS;
        F::FIELDS
    };
}

impl<T: Pod + Sync, F: Field + Sync, const TYPE_ID: i32> Message for PodAs<T, F, TYPE_ID> {
    // `F` may be an array, and the inspector and NumPy take a message to be a number or a struct.
    const TYPE: MessageType =
        MessageType::new(TYPE_ID, "Pod", &Layout::begin().field("value", |pod: &Self| pod).end());
}

impl<T: Pod + fmt::Debug, F: Field, const TYPE_ID: i32> fmt::Debug for PodAs<T, F, TYPE_ID> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
