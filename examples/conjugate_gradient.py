"""A conjugate-gradient solver, whose loop runs until the residual is small."""

import tempfile

import torch

import npu_inductor


@npu_inductor.autograph
def solve(a: torch.Tensor, b: torch.Tensor, tolerance: float = 1e-5, limit: int = 200) -> tuple[torch.Tensor, int]:
    """Solves `a @ x = b` for a symmetric positive definite `a`. Returns `x` and the number of steps."""
    x, residual, direction = torch.zeros_like(b), b, b
    squared, steps = residual.dot(residual), 0
    while squared.sqrt() > tolerance and steps < limit:
        image = a @ direction
        length = squared / direction.dot(image)
        x = x + length * direction
        residual = residual - length * image
        previous, squared = squared, residual.dot(residual)
        direction = residual + squared / previous * direction
        steps += 1
    return x, steps


def problem(size: int = 64, shift: float = 1.0, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
    """The smaller `shift` is, the more steps the solver takes."""
    root = torch.randn(size, size) / size**0.5
    return (root @ root.T + shift * torch.eye(size)).to(device), torch.randn(size).to(device)


def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    problems = [problem(shift=shift, device=device) for shift in (4.0, 0.5)]
    fast = torch.compile(solve, backend="npu", fullgraph=True)
    with npu_inductor.record() as report:
        for a, b in problems:
            (x, steps), (wanted, eager_steps) = fast(a, b), solve(a, b)
            torch.testing.assert_close(x, wanted, rtol=1e-4, atol=1e-4)
            print(f"{steps} steps on {device} ({eager_steps} in eager): residual {(a @ x - b).norm():.0e}")
    print(report)

    with tempfile.TemporaryDirectory() as folder:
        served = npu_inductor.load(npu_inductor.export(solve, problems[0], f"{folder}/solver.npuz"))
        for a, b in problems:
            torch.testing.assert_close(served(a, b)[0], solve(a, b)[0], rtol=1e-4, atol=1e-4)
    print("The artifact gives eager's results too.")


if __name__ == "__main__":
    main()
