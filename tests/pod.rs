//! Types that implement only bytemuck's traits, as messages and fields.

mod common;

use ringshard::message::{Field, PodAs};
use ringshard::{Error, Frame, Framer, Message, Queue};
use tempfile::TempDir;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use geometry::{Quat, Vec3};

/// Stands for another crate, which knows neither zerocopy nor ringshard.
mod geometry {
    use bytemuck::{Pod, Zeroable};

    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C)]
    pub struct Vec3 {
        pub x: f32,
        pub y: f32,
        pub z: f32,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C, align(16))]
    pub struct Quat(pub [f32; 4]);
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(16))]
struct QuatFields {
    xyzw: [f32; 4],
}
ringshard::message!(QuatFields { xyzw });

type Point = PodAs<Vec3, [f32; 3]>;
type Position = PodAs<Vec3, [f32; 3], 1>;
type Rotation = PodAs<Quat, QuatFields, 2>;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Path {
    id: u32,
    start: Point,
    bounds: [Point; 2],
    steps: [Point],
}
ringshard::message!(Path { id, start, bounds, ..steps }, type_id = 3);

const A: Vec3 = Vec3 { x: 1.0, y: 2.0, z: 3.0 };
const B: Vec3 = Vec3 { x: 4.0, y: 5.0, z: 6.0 };
const IDENTITY: Quat = Quat([0.0, 0.0, 0.0, 1.0]);

fn queue() -> (TempDir, Queue) {
    let folder = common::folder();
    let queue = Queue::named("pods").dir(folder.path());
    (folder, queue)
}

#[test]
fn a_pod_is_read_in_place_at_its_alignment() {
    let (_folder, queue) = queue();
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    // These two records take an odd number of words, so every other rotation needs padding.
    for _ in 0..4 {
        sender.send(&Position::new(A)).unwrap();
        sender.send(&7_u64).unwrap();
        sender.send(&Rotation::new(IDENTITY)).unwrap();
        assert_eq!(**receiver.recv::<Position>().unwrap(), A);
        assert_eq!(*receiver.recv::<u64>().unwrap(), 7);
        let message = receiver.recv::<Rotation>().unwrap();
        let rotation: &Quat = &message;
        assert_eq!(*rotation, IDENTITY);
        assert_eq!(bytemuck::bytes_of(rotation).as_ptr(), Rotation::as_bytes(&message).as_ptr());
    }
}

#[test]
fn slices_are_sent_claimed_and_received_as_pods() {
    let (_folder, queue) = queue();
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    for points in [&[A, B][..], &[]] {
        sender.send(Position::wrap_slice(points)).unwrap();
        let mut claim = sender.claim_slice::<[Position]>(points.len()).unwrap();
        Position::peel_slice_mut(&mut claim).copy_from_slice(points);
        claim.commit();
        for _ in 0..2 {
            assert_eq!(Position::peel_slice(&receiver.recv::<[Position]>().unwrap()), points);
        }
    }
}

#[test]
fn a_pod_is_a_field_alone_in_an_array_and_in_a_slice() {
    assert_eq!(Path::FIELDS.as_str(), "{id:u32,start:[f32;3],bounds:[[f32;3];2],steps:[[f32;3]]}");
    let (_folder, queue) = queue();
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    let mut claim = sender.claim_slice::<Path>(3).unwrap();
    claim.id = 9;
    *claim.start = A;
    claim.start.z = -1.0;
    claim.bounds = [A, B].map(Point::new);
    claim.steps.fill(Point::new(B));
    claim.commit();

    let path = receiver.recv::<Path>().unwrap();
    assert_eq!((path.id, *path.start, *path.bounds[1]), (9, Vec3 { z: -1.0, ..A }, B));
    assert_eq!(Point::peel_slice(&path.steps), [B; 3]);
}

#[test]
fn pods_stack_in_a_frame() {
    let (_folder, queue) = queue();
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    let mut framer = Framer::<Rotation>::new(0);
    let mut frame = sender.claim_frame(&mut framer, 256).unwrap();
    frame.stack_times(&Rotation::new(IDENTITY), 2).unwrap();
    frame.commit();

    let mut rotations = Vec::new();
    receiver.recv::<Frame<Rotation>>().unwrap().process(|rotation| rotations.push(**rotation)).unwrap();
    assert_eq!(rotations, [IDENTITY; 2]);
}

#[test]
fn another_size_or_alignment_is_a_mismatch() {
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    struct LessAligned {
        xyzw: [f32; 4],
    }
    ringshard::message!(LessAligned { xyzw });
    type Loose = PodAs<[f32; 4], LessAligned, 2>;
    assert_eq!(Loose::TYPE.to_string(), Rotation::TYPE.to_string());

    let (_folder, queue) = queue();
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    sender.send(&Position::new(A)).unwrap();
    sender.send(&Rotation::new(IDENTITY)).unwrap();
    assert!(matches!(receiver.recv::<PodAs<[f32; 4], [f32; 4], 1>>(), Err(Error::Mismatch { .. })));
    assert!(matches!(sender.send(&Loose::new([0.0; 4])), Err(Error::Mismatch { .. })));
}

#[cfg(feature = "cli")]
#[test]
fn dump_decodes_pods() {
    let (folder, queue) = queue();
    let mut sender = queue.sender().unwrap();
    sender.send(&Position::new(A)).unwrap();
    sender.send(&Rotation::new(IDENTITY)).unwrap();
    sender.send(Position::wrap_slice(&[A, B])).unwrap();

    let mut dump = std::process::Command::new(env!("CARGO_BIN_EXE_ringshard"));
    let output = dump.args(["dump", "pods"]).env("RINGSHARD_DIR", folder.path()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for line in [
        "type 1 (Pod) length 12: {value: [1.0, 2.0, 3.0]}",
        "type 2 (Pod) length 16: {value: {xyzw: [0.0, 0.0, 0.0, 1.0]}}",
        "type 1 (Pod) length 24: [{value: [1.0, 2.0, 3.0]}, {value: [4.0, 5.0, 6.0]}]",
    ] {
        assert!(text.contains(line), "{text}");
    }
}
