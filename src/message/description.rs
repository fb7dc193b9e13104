//! A message type as a segment records it, for a program that was not built with it.

use super::MessageType;
use super::types::fingerprint;

#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Description {
    /// The id in the high half, and the fingerprint in the low.
    pub key: u64,
    /// Of the fixed part.
    pub size: usize,
    pub align: usize,
    /// The name and the layout, such as `Tick{id:u64,price:f64}`.
    pub text: String,
}

impl Description {
    #[inline]
    pub fn id(&self) -> i32 {
        (self.key >> 32) as i32
    }

    /// The text without the name.
    pub fn layout(&self) -> &str {
        self.text.find(['{', '<']).map_or(&self.text, |start| &self.text[start..])
    }

    /// Whether the text is the one that the key was made from: not cut short, half written or of an earlier layout.
    pub fn is_whole(&self) -> bool {
        fingerprint(self.layout(), self.align) == self.key as u32
    }
}

impl From<&MessageType> for Description {
    fn from(message: &MessageType) -> Self {
        Self { key: message.key(), size: message.size(), align: message.align, text: message.to_string() }
    }
}
