//! Every kind of channel on tokio.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use ringshard::{Async, Client, Receiver, Sender, Server, WorkReceiver};

use super::*;

enum AsyncTx {
    Sender(Box<Async<Sender>>),
    Client(Box<Async<Client>>),
}

impl AsyncTx {
    fn new(sender: Tx) -> Self {
        match sender {
            Tx::Sender(sender) => Self::Sender(Async::new(*sender).into()),
            Tx::Client(client) => Self::Client(Async::new(*client).into()),
        }
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Sender(sender) => sender.send(bytes).await,
            Self::Client(client) => client.send(bytes).await.map(drop),
        }
    }
}

enum AsyncRx {
    Receiver(Async<Receiver>),
    Work(Async<WorkReceiver>),
    Server(Async<Server>),
}

impl AsyncRx {
    fn new(receiver: Rx) -> Self {
        match receiver {
            Rx::Receiver(receiver) => Self::Receiver(Async::new(receiver)),
            Rx::Work(receiver) => Self::Work(Async::new(receiver)),
            Rx::Server(server) => Self::Server(Async::new(server)),
        }
    }

    async fn recv(&mut self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Receiver(receiver) => receiver.recv::<[u8]>().await?.to_vec(),
            Self::Server(server) => server.recv::<[u8]>().await?.0.to_vec(),
            Self::Work(receiver) => {
                let task = receiver.recv::<[u8]>().await?;
                let bytes = task.to_vec();
                task.ack();
                bytes
            }
        })
    }
}

/// Drops `future` if it is still pending after so many polls.
async fn poll_only<T>(mut polls: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if polls == 1 => Poll::Ready(None),
        Poll::Pending => {
            polls -= 1;
            Poll::Pending
        }
    })
    .await
}

/// It also shows that the future can move between threads.
async fn in_time<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::time::timeout(DEADLINE, future).await.expect("it ends in time")
}

#[tokio::test]
async fn a_task_hears_of_messages_and_then_of_the_senders_death() {
    for kind in KINDS {
        let folder = folder();
        let mut receiver = AsyncRx::new(attach(|| kind.receiver(folder.path())).unwrap());
        let child = spawn_sender(kind, folder.path());
        for line in ["one", "two"] {
            let (message, ()) = tokio::join!(biased; in_time(receiver.recv()), async { child.tell(line) });
            assert_eq!(message.unwrap(), line.as_bytes());
        }
        let (death, pid) = tokio::join!(biased; in_time(receiver.recv()), async { child.kill() });
        assert_died(death, pid);
        drop(receiver);
        assert_eq!(files_in(folder.path()), 0, "{kind:?}");
    }
}

#[tokio::test]
async fn dropped_futures_lose_and_repeat_nothing() {
    for kind in KINDS {
        let folder = folder();
        let (receiver, sender) = pair(kind, folder.path());
        let (mut receiver, mut sender) = (AsyncRx::new(receiver), AsyncTx::new(sender));
        // A lossy receiver gets everything only while that fits in the ring.
        let count = if kind == Kind::Lossy { 6 } else { 200 };
        assert!(poll_only(1, receiver.recv()).await.is_none());
        let sending = async {
            for number in 0..count {
                while poll_only(1 + number % 3, sender.send(&[number as u8; 500])).await.is_none() {
                    tokio::task::yield_now().await;
                }
            }
        };
        let receiving = async {
            let mut number = 0;
            while number < count {
                match poll_only(1 + number % 2, receiver.recv()).await {
                    Some(message) => {
                        assert_eq!(message.unwrap(), [number as u8; 500], "{kind:?}");
                        number += 1;
                    }
                    None => tokio::task::yield_now().await,
                }
            }
        };
        in_time(async { tokio::join!(sending, receiving) }).await;
        assert!(poll_only(1, receiver.recv()).await.is_none());
    }
}

#[tokio::test]
async fn the_reply_to_a_dropped_call_is_not_taken_for_the_next() {
    let folder = folder();
    let mut client = Async::new(attach(|| kinds::service(folder.path()).client()).unwrap());
    assert!(poll_only(1, client.call::<[u8], [u8]>(b"dropped")).await.is_none());
    let child = Process::spawn(echo, &[folder.path().to_str().unwrap()]);
    assert_eq!(&*in_time(client.call::<[u8], [u8]>(b"wanted")).await.unwrap(), b"wanted");
    let pid = child.kill();
    assert_died(in_time(client.call::<[u8], [u8]>(b"late")).await, pid);
}

#[test]
fn a_handle_outlives_its_runtime() {
    let folder = folder();
    let (receiver, mut sender) = pair(Kind::Queue, folder.path());
    let mut receiver = AsyncRx::new(receiver);
    for line in [b"one", b"two"] {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let send = async {
                tokio::time::sleep(Duration::from_millis(30)).await;
                sender.try_send(line).unwrap();
            };
            assert_eq!(tokio::join!(in_time(receiver.recv()), send).0.unwrap(), line);
        });
    }
}
