"""A model's descriptors and an SVM, as one file that labels images."""

from dataclasses import dataclass

from netvlad.classification.describer import Describer
from netvlad.classification.svm import Svm
from netvlad.files import Arrays, PathLike, write_arrays
from netvlad.model import Images, as_list, unpack
from netvlad.work import progress

FORMAT_VERSION = 3  # as its model's
SVM_ARRAYS = ("weights", "biases", "support")
LABELLED_AT_ONCE = 1024  # images, so that their descriptors take little memory


@dataclass
class Classifier:
    """A scene classifier, as `netvlad classify` writes it. Open one with `Classifier.load`."""

    describer: Describer  # from images to descriptors
    svm: Svm  # from descriptors to indices into `classes`
    classes: list[str]

    def predict(self, images: Images) -> list[str]:
        """The name of each image's class. It takes whatever `Model.embed` takes."""
        images = as_list(images)
        labels: list[int] = []
        with progress("Labelling", len(images)) as bar:
            for start in range(0, len(images), LABELLED_AT_ONCE):
                (descriptors,) = self.describer.from_images(images[start : start + LABELLED_AT_ONCE])
                labels.extend(self.svm.predict(descriptors))
                bar.update(len(descriptors))
        return [self.classes[label] for label in labels]

    def save(self, path: PathLike) -> None:
        """Write the features, the vocabulary and the SVM as one safetensors file."""
        model, arrays = self.describer.model.pack()
        describer = {name: getattr(self.describer, name) for name in ("levels", "power", "mirror")}
        header = {"model": model, "describer": describer, "form": self.svm.form, "classes": self.classes}
        arrays |= {f"svm.{name}": getattr(self.svm, name) for name in SVM_ARRAYS}
        write_arrays(path, "classifier", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: PathLike, device: str = "auto") -> "Classifier":
        """Open a classifier file, on CUDA if there is one."""
        file = Arrays(path, "classifier", FORMAT_VERSION)
        header = file.header
        model = unpack(header["model"], file).place(device)
        weights, biases, support = (file[f"svm.{name}"] for name in SVM_ARRAYS)
        svm = Svm(header["form"], weights, biases, support)
        return cls(Describer(model, **header["describer"]), svm, header["classes"])
