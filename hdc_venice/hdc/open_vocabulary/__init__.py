"""The model `hdc-open`: the object network, plus a dense head for names outside its classes.

The object network is that of the pretrained `starter` model, which proposes objects of COCO's
categories. The dense head segments any name from its SigLIP 2 similarity maps.
"""
