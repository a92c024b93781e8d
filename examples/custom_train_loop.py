"""Train a pretrained ResNet-50 in a loop of your own, with any optax optimizer, loss and augmentation.

python examples/custom_train_loop.py
"""

import jax
import jax.numpy as jnp
import optax

from mdjax import networks, training


def flip_image(key, image, label):
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image), label


key = jax.random.key(0)
network = networks.create_classifier("resnet50", num_classes=2)
variables = networks.init_variables(key, network, weights="timm/resnet50.tv_in1k")
loss_fn = optax.softmax_cross_entropy_with_integer_labels
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.lion(1e-5))
trainer = training.create_trainer(network.apply, loss_fn, optimizer, augment_fn=flip_image, ema_decay=0.999)

state = trainer.init(variables)
train_step = jax.jit(trainer.train_step, donate_argnums=1)
batch = training.Batch(jax.random.uniform(key, (8, 64, 64, 3), maxval=255), jnp.arange(8) % 2)
for _ in range(3):
    state, metrics = train_step(key, state, batch)
    print(metrics["loss"])
