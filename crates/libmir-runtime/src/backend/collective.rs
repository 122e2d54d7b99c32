use crate::error::Result;

/// One rank's link to the others that run parts of the same model.
///
/// Every rank makes the same calls in the same order, with buffers of the same lengths. Once a rank has
/// [failed](Self::fail) or is gone, all calls that wait for it and all later ones fail with
/// [`RankFailed`](crate::Error::RankFailed).
pub trait Collective {
    /// Numbers where the back end keeps them.
    type Buffer: ?Sized;

    /// Which rank this is, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn ranks(&self) -> usize;

    /// Replaces `values` by their sums over all ranks. Every rank gets the same bits.
    fn sum(&self, values: &mut Self::Buffer) -> Result<()>;

    /// Fills `all` with each rank's `own` in turn.
    fn gather(&self, own: &Self::Buffer, all: &mut Self::Buffer) -> Result<()>;

    /// Tells the others that this rank will make no more calls, and why.
    fn fail(&self, reason: &str);
}
